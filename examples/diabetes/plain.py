"""The same training as a plain script, for `stepwell exec`."""

import argparse
import pickle
from pathlib import Path

import pandas as pd
from sklearn.linear_model import Ridge
from sklearn.metrics import mean_squared_error
from sklearn.model_selection import train_test_split

import stepwell as sw

parser = argparse.ArgumentParser()
parser.add_argument("--alpha", type=float, default=0.5)
alpha = parser.parse_args().alpha

training, held_out = train_test_split(pd.read_csv("diabetes.csv"), test_size=0.2, random_state=0)
model = Ridge(alpha=alpha).fit(training.drop(columns="target"), training["target"])
mse = mean_squared_error(held_out["target"], model.predict(held_out.drop(columns="target")))
Path("model.pkl").write_bytes(pickle.dumps(model))
sw.log_metric("mse", mse)
print(f"mse {mse:.1f}")
