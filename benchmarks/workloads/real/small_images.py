import glob

from PIL import Image

import stepwell as sw


@sw.step
def decode():
    return [Image.open(path).getpixel((0, 0))[0] for path in sorted(glob.glob("data/*.png"))]


@sw.step
def total(values):
    return sum(values) + 0


@sw.pipeline
def main():
    return total(decode())
