"""One step is given the large input, and another opens it by itself."""

import os

import numpy as np

import stepwell as sw


def last_byte(path: str | os.PathLike) -> int:
    with open(path, "rb") as file:
        file.seek(-1, os.SEEK_END)
        return file.read()[0]


@sw.step
def declared(data: sw.File) -> int:
    return last_byte(data)


@sw.step
def undeclared() -> int:
    return last_byte("input.bin")


@sw.step
def spread(first: int, second: int) -> np.ndarray:
    return np.full(1_000_000, first + second, dtype=np.int64)


@sw.step
def total(array: np.ndarray) -> int:
    return int(array.sum())


@sw.step
def times(number: int, factor: int) -> int:
    return number * factor


@sw.pipeline
def main(factor: int) -> int:
    return times(total(spread(declared(sw.File("input.bin")), undeclared())), factor)
