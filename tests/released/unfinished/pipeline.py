"""Stops in the middle of a map while `/srv/hold` exists, so that its run can be killed."""

import time
from pathlib import Path

import stepwell as sw


@sw.step
def count() -> list[int]:
    return [1, 2]


@sw.step(tags=["work"], max_parallel=1)
def square(number: int) -> int:
    print("squaring", number, flush=True)
    (sw.context().checkpoint_dir / "number").write_text(str(number))
    (sw.context().output_dir / "notes.txt").write_text("so far")
    if number == 2 and Path("/srv/hold").exists():
        Path("/srv/held").touch()
        time.sleep(600)
    return number**2


@sw.step
def total(squares: list[int]) -> int:
    return sum(squares)


@sw.pipeline
def main() -> int:
    return total(square.map(count()))
