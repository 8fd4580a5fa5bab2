"""Work that times itself: watched as a step, and unwatched as a script that takes WORK SIZE."""

import ctypes
import json
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

import stepwell as sw


def image_paths(count: int) -> list[str]:
    return [f"images/{number}.png" for number in range(count)]


def draw(count: int) -> int:
    os.mkdir("images")
    random = np.random.default_rng(0)
    for path in image_paths(count):
        Image.fromarray(random.integers(256, size=(32, 32, 3), dtype=np.uint8)).save(path)
    return count


def prepared_fit(rows: int) -> Callable[[], float]:
    from sklearn.datasets import make_classification
    from sklearn.ensemble import RandomForestClassifier

    features, labels = make_classification(rows, random_state=0)
    forest = RandomForestClassifier(random_state=0)
    return lambda: float(forest.fit(features, labels).feature_importances_[0])


def stat_all(paths: list[str]) -> int:
    return sum(os.stat(path).st_size for path in paths)


def open_all(paths: list[str]) -> int:
    for path in paths:
        os.close(os.open(path, os.O_RDONLY))
    return len(paths)


def open_natively(paths: list[str]) -> int:
    library = ctypes.CDLL(None)
    return sum(library.close(library.open(path.encode(), os.O_RDONLY)) == 0 for path in paths)


def brightness(path: str) -> int:
    with Image.open(path) as image:
        return int(np.asarray(image).sum())


def decode_all(paths: list[str], workers: int) -> int:
    with multiprocessing.get_context("fork").Pool(workers) as pool:
        return sum(pool.map(brightness, paths))


def prepared(work: str, size: int) -> Callable[[], float]:
    if work == "fit":
        return prepared_fit(size)
    if work == "draw":
        return partial(draw, size)
    if work.startswith("decode-"):
        return partial(decode_all, image_paths(size), int(work.removeprefix("decode-")))
    calls = {"stat": stat_all, "open": open_all, "native-open": open_natively}
    return partial(calls[work], image_paths(size))


@sw.step
def timed(work: str, size: int) -> dict:
    action = prepared(work, size)
    started = time.perf_counter()
    value = action()
    seconds = time.perf_counter() - started
    traced = "TracerPid:\t0\n" not in Path("/proc/self/status").read_text()
    return {"value": value, "seconds": seconds, "traced": traced}


@sw.pipeline
def main(work: str, size: int) -> dict:
    return timed(work, size)


if __name__ == "__main__":
    print(json.dumps(timed(sys.argv[1], int(sys.argv[2]))))
