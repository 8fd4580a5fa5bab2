"""Run a workload's `main` as plain Python: each step is a function, and each map a loop."""

import importlib
import json
import sys
from types import SimpleNamespace


def step(function):
    function.map = lambda items, **fixed: [function(item, **fixed) for item in items]
    return function


sys.modules["stepwell"] = SimpleNamespace(step=step, pipeline=lambda function: function)
print(json.dumps(importlib.import_module(sys.argv[1]).main()))
