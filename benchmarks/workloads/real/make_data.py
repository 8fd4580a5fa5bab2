"""Write the input files of one workload."""

import random
import sys
from pathlib import Path

random.seed(0)
Path("data").mkdir()
if sys.argv[1] == "small_files":
    for number in range(2000):
        Path(f"data/{number}.txt").write_text(random.randbytes(6000).hex())
elif sys.argv[1] in ("small_images", "fine_tune"):
    from PIL import Image

    for number in range(10_000):
        Image.frombytes("RGB", (32, 32), random.randbytes(3072)).save(f"data/{number}.png")
elif sys.argv[1] == "query_files":
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    for number in range(1000):
        shops, prices = np.random.default_rng(number).integers(0, 500, (2, 20_000))
        pq.write_table(pa.table({"shop": shops, "price": prices}), f"data/{number}.parquet")
