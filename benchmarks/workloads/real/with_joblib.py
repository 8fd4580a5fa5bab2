"""Run a workload's `main` with joblib's cache on each step. It doesn't notice a changed file."""

import importlib
import json
import sys
from types import SimpleNamespace

from joblib import Memory

memory = Memory("cache", verbose=0)


def step(function):
    cached = memory.cache(function)
    cached.map = lambda items, **fixed: [cached(item, **fixed) for item in items]
    return cached


sys.modules["stepwell"] = SimpleNamespace(step=step, pipeline=lambda function: function)
print(json.dumps(importlib.import_module(sys.argv[1]).main()))
