"""Calibrate a classifier, set its threshold from what mistakes cost, store it and serve it: `python flows/costs.py`."""

import numpy as np
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import load_breast_cancer
from sklearn.metrics import make_scorer
from sklearn.model_selection import TunedThresholdClassifierCV, train_test_split

import manyfit

MISSED, FALSE_ALARM = 20, 1  # what each mistake costs


def cost(actual, predicted):
    return np.mean(MISSED * (actual > predicted) + FALSE_ALARM * (actual < predicted))


def main(store="runs/costs"):
    X, benign = load_breast_cancer(return_X_y=True, as_frame=True)
    X_train, X_new, y_train, y_new = train_test_split(X, 1 - benign, random_state=0)

    calibrated = CalibratedClassifierCV(manyfit.Classifier("logistic"), cv=3)
    model = TunedThresholdClassifierCV(calibrated, scoring=make_scorer(cost, greater_is_better=False), cv=3)
    print(manyfit.train(model, X_train, y_train, store=store))

    # The wrappers hold `cost`, which is code, so loading needs trust.
    served = manyfit.load(store, trust_code=True).predict(X_new)
    print(f"Cost for each new row: {cost(y_new, served.predicted):.2f} at the tuned threshold")
    print(f"Cost for each new row: {cost(y_new, served.proba_1 > 0.5):.2f} at a half")


if __name__ == "__main__":
    main()
