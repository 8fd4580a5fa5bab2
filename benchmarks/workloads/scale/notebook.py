"""Time cells in a real kernel: three plain calls, and `sw.run` cold, cached and after an edit."""

import json
import time

from jupyter_client.manager import start_new_kernel

STEPS = """
import pandas as pd
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier

import stepwell as sw

@sw.step
def load():
    features, labels = make_classification(5_000, random_state=0)
    return pd.DataFrame(features).add_prefix("x").assign(label=labels)

@sw.step
def train(frame):
    return RandomForestClassifier(random_state=0).fit(frame.drop(columns="label"), frame.label)

@sw.pipeline
def main():
    frame = load()
    return score(train(frame), frame)
"""
LAST = """
@sw.step
def score(model, frame):
    return model.score(frame.drop(columns="label"), frame.label) + {}
"""


def timed(cell: str) -> float:
    began = time.perf_counter()
    reply = client.execute_interactive(cell, output_hook=lambda _: None)["content"]
    assert reply["status"] == "ok", reply
    return time.perf_counter() - began


kernel, client = start_new_kernel()
timed(STEPS + LAST.format(0))
seconds = [timed("frame = load(); expected = score(train(frame), frame)")]
seconds += [timed("assert sw.run(main).result == expected") for _ in range(2)]
timed(LAST.format(1))
seconds.append(timed("assert sw.run(main).result == expected + 1"))
kernel.shutdown_kernel(now=True)
print(json.dumps(seconds))
