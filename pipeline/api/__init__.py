"""The Python API. `pipeline/__init__.py` lists what is public."""
