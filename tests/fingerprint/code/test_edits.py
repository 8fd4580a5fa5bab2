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
from support.code_sandbox import changed, observe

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


ESTIMATOR = """
from sklearn.preprocessing import StandardScaler
S = StandardScaler(copy=«True→False»).set_output(transform="pandas")
f = lambda: 0
"""
MAPPED_CLASSES = """
from sqlalchemy import ForeignKey, String
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship
from sqlalchemy.util import langhelpers
langhelpers._creation_order = 1  # as in a new process
SIZE, TWICE, OTHER = {size}, {twice}, {other}
class Base(DeclarativeBase): pass
class User(Base):
  __tablename__ = "users"
  id: Mapped[str] = mapped_column(String(SIZE), primary_key=True)
  pets = relationship("Pet", lazy="{lazy}")
class Pet(Base):
  __tablename__ = "pets"
  id: Mapped[str] = mapped_column(ForeignKey("users.id"), primary_key=True)
  def legs(self): return 2 * TWICE
def f():
  pets = User.pets.property
  return User.id.type.length, pets.lazy, pets.mapper.class_().legs()
"""


@pytest.mark.slow
def test_setting_up_one_estimator_is_no_option_of_the_library(tmp_path):
    (before, _), (after, _) = both_versions(tmp_path, {"lib.py": ESTIMATOR}, "loaded")
    assert changed(before, after) == set()


@pytest.mark.slow
@pytest.mark.parametrize(
    "edit", [{"other": "«1→2»"}, {"size": "«1→2»"}, {"twice": "«1→2»"}, {"lazy": "«select→joined»"}]
)
def test_mapped_classes_count_by_what_they_are_made_of(tmp_path, edit):
    text = MAPPED_CLASSES.format(**{"size": 1, "twice": 1, "other": 1, "lazy": "select"} | edit)
    (before, old), (after, new) = both_versions(tmp_path, {"lib.py": text}, "loaded")
    assert bool(changed(before, after)) == (old != new) == ("other" not in edit)
    assert not before.uncheckable


@pytest.mark.parametrize(
    "case", ["helper", "constant", "method", "base class", "property", "decorator", "lru_cache"]
)
def test_only_the_narrowest_part_changes(tmp_path, case):
    part, project = COUNTS[case]
    (before, _), (after, _) = both_versions(tmp_path, project, "loaded")
    assert changed(before, after) == {part}
