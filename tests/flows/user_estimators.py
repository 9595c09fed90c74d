"""Estimators as users write them, sound and otherwise."""

import ctypes
import time

from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.decomposition import PCA
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import Ridge


def components(n=2):
    return PCA(n)


def unseeded_forest():
    return RandomForestRegressor(5)


class Troubled(RegressorMixin, BaseEstimator):
    """Ridge, but in trouble whenever it trains on the target 999."""

    def __init__(self, trouble="raise", seconds=0.0):
        self.trouble, self.seconds = trouble, seconds

    def fit(self, x, y):
        time.sleep(self.seconds)
        if 999 in y:
            if self.trouble == "crash":
                ctypes.string_at(0)
            time.sleep(3600 * (self.trouble == "hang"))
            raise ArithmeticError("too large")
        self.ridge_ = Ridge().fit(x, y)
        return self

    def predict(self, x):
        return self.ridge_.predict(x)


def troubled(trouble="raise", seconds=0.0):
    return Troubled(trouble, seconds)


def raising():
    raise KeyError("no such layer")


def forgetful():
    Ridge()


def needy(width):
    return Ridge(width)
