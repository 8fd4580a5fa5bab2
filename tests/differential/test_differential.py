"""Generated pipelines give what plain Python gives, in every mode.

`python -m differential`, run in `tests`, tries any seeds and shrinks a failure.
"""

import sys
from dataclasses import replace
from itertools import count
from pathlib import Path

import pytest
from differential.generator import generate
from differential.modes import Trial
from differential.parts import KINDS
from differential.shrinking import shrink

BIN = Path(sys.executable).parent
QUICK = 4  # pipelines, which have a part of every kind between them


def check(project, folder):
    found = Trial(project, folder / "trial", BIN).run()
    assert not found, "\n".join([*map(str, found), f"sh {folder}/trial/replay.sh"])


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.slow] * bool(n)) for n in range(QUICK)]
)
def test_a_part_of_every_kind(seed, tmp_path):
    kinds = KINDS[seed::QUICK]
    projects = (generate(each, kinds, len(kinds), library="") for each in count(seed * 100))
    # A refusal would hide the other parts, and a gap would leave out a mode for them all.
    whole = (p for p in projects if not any(e.part.refusal or e.part.gaps for e in p.parts))
    check(next(whole), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "library",
    ["numpy", "pandas", *(pytest.param(n, marks=pytest.mark.long) for n in ("torch", "sklearn"))],
)
def test_a_pipeline_with_a_library(library, tmp_path):
    check(generate(0, size=2, library=library), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "seed", [*range(5), *(pytest.param(seed, marks=pytest.mark.long) for seed in range(5, 100))]
)
def test_a_seed(seed, tmp_path):
    check(generate(seed), tmp_path)


@pytest.mark.slow
def test_a_difference_is_found_and_shrunk_to_its_part(tmp_path):
    project = generate(0, ["values.counts", "body.dict"], size=2)
    first, last = project.parts
    code = "@FOCUS\ndef look_2():\n    return tell(os.getenv('IN_JOB'))"
    odd = replace(last, part=replace(last.part, name="odd", code=code, body="out_2 = look_2()"))
    trial = Trial(replace(project, parts=(first, odd), far=("look_2",)), tmp_path / "trial", BIN)
    (difference,) = trial.run(["job"])
    assert (difference.mode, difference.part, difference.check) == ("job", "odd", "result")
    smallest, _ = shrink(trial, difference)
    assert [each.part.name for each in smallest.project.parts] == ["odd"]
