import numpy as np

import stepwell as sw


@sw.step
def make():
    return np.arange(25_000_000, dtype="float64").reshape(500, -1)


@sw.step
def row_sum(row, array):
    return float(array[row].sum())


@sw.step
def total(sums):
    return sum(sums) + 0


@sw.pipeline
def main():
    return total(row_sum.map(range(300), array=make()))
