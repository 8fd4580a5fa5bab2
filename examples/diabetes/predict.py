"""Predict with the promoted model. This needs the store, and nothing of the project."""

import sys

import pandas as pd

import stepwell as sw

run = sw.get_run(labels={"stage": "prod"}, store=sys.argv[1])
model = run.steps["train"].result
patient = pd.DataFrame([[59, 2, 32.1, 101, 157, 93.2, 38, 4, 4.86, 87]])
patient.columns = model.feature_names_in_
print(f"alpha={run.params['alpha']}: {model.predict(patient)[0]:.0f}")
