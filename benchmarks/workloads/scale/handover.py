"""An array goes from one step to the next or, as a script, through `np.save` and `np.load`."""

import json
import os
import sys
import time

import numpy as np

import stepwell as sw


@sw.step
def make(length: int) -> np.ndarray:
    array = np.arange(length)
    sw.log_metric("made", time.time())
    return array


@sw.step
def receive(array: np.ndarray) -> dict:
    """It has arrived once every page was touched. A second sum shows what the adding took."""
    total = int(array.sum())
    touched = time.time()
    array.sum()
    return {"total": total, "arrived": touched - (time.time() - touched)}


@sw.pipeline
def main(length: int) -> dict:
    return receive(make(length))


if __name__ == "__main__":
    array = np.arange(int(sys.argv[1]))
    made = time.time()
    np.save("array.npy", array)
    del array
    print(json.dumps(receive(np.load("array.npy")) | {"made": made}))
    os.remove("array.npy")
