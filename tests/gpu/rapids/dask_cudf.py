"""A lazy frame whose partitions only a process with a GPU could compute."""


class DataFrame:
    dask = loc = None
    ndim = 2

    def __init__(self, partitioned):
        self._partitioned = partitioned

    def to_backend(self, backend):
        assert backend == "pandas"
        return self._partitioned
