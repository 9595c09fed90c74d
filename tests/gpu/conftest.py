import pytest


@pytest.fixture(scope="session")
def driver(tmp_path_factory):
    """The folder in which the pretend libraries are built, once."""
    return tmp_path_factory.mktemp("driver")
