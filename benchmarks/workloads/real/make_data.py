"""Write the input files of one workload."""

import random
import sys
from pathlib import Path

random.seed(0)
Path("data").mkdir()
if sys.argv[1] == "small_files":
    for number in range(2000):
        Path(f"data/{number}.txt").write_text(random.randbytes(6000).hex())
elif sys.argv[1] == "small_images":
    from PIL import Image

    for number in range(10_000):
        Image.frombytes("RGB", (32, 32), random.randbytes(3072)).save(f"data/{number}.png")
