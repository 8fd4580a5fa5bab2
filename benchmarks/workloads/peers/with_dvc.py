"""The stages' program: STAGE ARGUMENT OUTPUT."""

import json
import sys
from pathlib import Path

from tally import tally


def read(path: str | Path):
    return json.loads(Path(path).read_text())


STAGES = {
    "numbers": lambda size: list(range(int(size))),
    "double": lambda file: [2 * value for value in read(file)],
    "total": lambda file: sum(read(file)),
    "square": lambda number: int(number) ** 2,
    "merge": lambda folder: sum(map(read, Path(folder).glob("*.json"))),
}

if __name__ == "__main__":
    stage, argument, output = sys.argv[1:]
    tally()
    Path(output).parent.mkdir(exist_ok=True)
    Path(output).write_text(json.dumps(STAGES[stage](argument)))
