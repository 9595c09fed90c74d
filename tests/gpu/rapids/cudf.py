"""Frames that, like cuDF's, give up their values only when they are asked by name."""


class _OnTheCard:
    def __init__(self, values):
        self._values = values
        self.shape = values.shape

    def __len__(self):
        return len(self._values)

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a host NumPy array is not allowed")

    def to_pandas(self):
        return self._values.copy()

    def to_numpy(self):
        return self._values.to_numpy()


class DataFrame(_OnTheCard):
    pass


class Series(_OnTheCard):
    pass


def from_pandas(obj):
    return (DataFrame if obj.ndim == 2 else Series)(obj)
