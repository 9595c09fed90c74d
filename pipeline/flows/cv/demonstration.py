"""The table that `cv` uses when it is given none."""

import pandas as pd


def load() -> pd.DataFrame:
    """442 diabetes patients (Efron, Hastie, Johnstone and Tibshirani, 2004), as scikit-learn ships them."""
    from sklearn.datasets import load_diabetes

    return load_diabetes(as_frame=True, scaled=False).frame.rename(columns={"target": "progression"})
