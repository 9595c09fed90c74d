"""Workload S as a user of scikit-learn writes it: `python -m benchmarks.script TABLE TARGET`."""

import sys

import pandas as pd
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

x = pd.read_csv(sys.argv[1])
y = x.pop(sys.argv[2])
print(cross_val_score(make_pipeline(StandardScaler(), Ridge()), x, y, cv=KFold(5, shuffle=True)).mean())
