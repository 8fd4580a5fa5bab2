import zlib

import stepwell as sw


@sw.step
def compress(path):
    with open(path, "rb") as file:
        return len(zlib.compress(file.read()))


@sw.step
def total(sizes):
    return sum(sizes) + 0


@sw.pipeline
def main():
    return total(compress.map([f"data/{number}.txt" for number in range(2000)]))
