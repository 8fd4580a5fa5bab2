"""Write `generated.py`, whose first step reaches as many functions as the argument says."""

import sys
from pathlib import Path

PER_MODULE = 100
FUNCTION = """

def f{number}(x, k=2):
    if x < 0:
        return f{next}(x) + sum(math.sqrt(i) for i in range(k)) * SCALE
    return x + TABLE["a"] + {number}
"""
PIPELINE = """\
import stepwell as sw
from package import {modules}


@sw.step
def wide(x):
    return sum([{calls}])


@sw.step
def last(x):
    return 0 + x


@sw.pipeline
def main():
    return last(wide(1))
"""

names = [f"m{number}" for number in range(int(sys.argv[1]) // PER_MODULE)]
Path("package").mkdir()
Path("package/__init__.py").touch()
for scale, name in enumerate(names):
    functions = (FUNCTION.format(number=n, next=(n + 1) % PER_MODULE) for n in range(PER_MODULE))
    head = f"import math\n\nSCALE = {scale}\nTABLE = {{'a': {scale}}}\n"
    Path(f"package/{name}.py").write_text(head + "".join(functions))
calls = ", ".join(f"{name}.f0(x)" for name in names)
Path("generated.py").write_text(PIPELINE.format(modules=", ".join(names), calls=calls))
