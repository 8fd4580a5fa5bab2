"""Runs the cases in the two text files beside this one.

A case starts with `=== name | the part that must change`. It is a module `lib` with a function `f`,
or several files that each start with `--- path`. Its edit is written as «before→after». It is tried
with `lib` imported at the top of the step's module, and inside the step.
"""

import decimal
import os
import random
import re
import string
from pathlib import Path

import numpy as np
import pytest
from code_sandbox import changed, observe

MAINS = {
    "loaded": "import lib\ndef run():\n    return lib.f()\n",
    "lazy": "def run():\n    import lib\n    return lib.f()\n",
}


def cases(filename):
    found = {}
    for block in Path(__file__).with_name(filename).read_text("utf-8").split("=== ")[1:]:
        title, _, text = block.partition("\n")
        name, _, part = title.partition(" | ")
        pieces = re.split(r"^--- (.*)\n", text, flags=re.MULTILINE)[1:] or ["lib.py", text]
        found[name] = part, dict(zip(pieces[::2], pieces[1::2], strict=True))
    return found


COUNTS = cases("edits_that_count.txt")
DOES_NOT_COUNT = cases("edits_that_do_not_count.txt")
DOES_NOT_COUNT["line endings"] = "", {"lib.py": "«→\ufeff»def f():«\n→\r\n»  return 'é'"}
# While `lib` isn't loaded, what its import reads is watched in the task instead.
READ_IN_THE_TASK = {"cache filled at import"}


@pytest.fixture(autouse=True)
def _restore_libraries(monkeypatch):
    monkeypatch.setattr(string, "capwords", string.capwords)
    monkeypatch.setitem(os.environ, "K", "")
    state = random.getstate()
    with decimal.localcontext(), np.printoptions(), np.errstate(**np.geterr()):
        yield
    random.setstate(state)


def both_versions(tmp_path, project, main):
    files = {"main.py": MAINS[main], **project}
    for side in (1, 2):
        pick = re.compile("«(.*?)→(.*?)»", re.DOTALL)
        version = {name: pick.sub(rf"\{side}", text) for name, text in files.items()}
        yield observe(tmp_path / f"checkout {side}", version)


@pytest.mark.parametrize("main", MAINS)
@pytest.mark.parametrize("case", COUNTS)
def test_an_edit_that_changes_the_result_changes_the_print(tmp_path, case, main):
    part, project = COUNTS[case]
    (before, old), (after, new) = both_versions(tmp_path, project, main)
    assert old != new
    if main == "loaded":
        assert part in changed(before, after)
    else:
        assert bool(changed(before, after)) != (case in READ_IN_THE_TASK)
    assert not before.uncheckable


@pytest.mark.parametrize("main", MAINS)
@pytest.mark.parametrize("case", DOES_NOT_COUNT)
def test_other_edits_leave_the_print_alone(tmp_path, case, main):
    (before, old), (after, new) = both_versions(tmp_path, DOES_NOT_COUNT[case][1], main)
    assert old == new
    assert changed(before, after) == set()
    assert not before.uncheckable


@pytest.mark.parametrize(
    "case", ["helper", "constant", "method", "base class", "property", "decorator", "lru_cache"]
)
def test_only_the_narrowest_part_changes(tmp_path, case):
    part, project = COUNTS[case]
    (before, _), (after, _) = both_versions(tmp_path, project, "loaded")
    assert changed(before, after) == {part}
