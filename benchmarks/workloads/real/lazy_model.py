import functools
import time

import stepwell as sw


@functools.cache
def model():
    time.sleep(2)
    return {"weight": 3}


@sw.step
def score(number):
    return model()["weight"] * number


@sw.step
def total(scores):
    return sum(scores) + 0


@sw.pipeline
def main():
    return total(score.map(range(20)))
