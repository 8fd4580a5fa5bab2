"""Runs the cases in `cases/code` against the code digest alone, which takes milliseconds."""

import decimal
import os
import random
import string

import numpy as np
import pytest
from support.code_sandbox import changed, observe
from support.reuse_cases import AFTER, BEFORE, parse_cases, read_cases

CALLERS = {
    "loaded": "import {0}\ndef run():\n    return {0}.step()\n",
    "lazy": "def run():\n    import {0}\n    return {0}.step()\n",
}
CASES = read_cases("code", {"lazy", "other reasons"})
# Editors and git would spoil these characters in a text file.
CASES += parse_cases(
    "layout", "=== line endings | reused\n«→\ufeff»def step():«\n→\r\n»    return 'é'"
)


@pytest.fixture(autouse=True)
def _restore_libraries(monkeypatch):
    monkeypatch.setattr(string, "capwords", string.capwords)
    monkeypatch.setitem(os.environ, "K", "")
    state = random.getstate()
    with decimal.localcontext(), np.printoptions(), np.errstate(**np.geterr()):
        yield
    random.setstate(state)


@pytest.mark.parametrize("caller", CALLERS)
@pytest.mark.parametrize("case", [pytest.param(c, id=c.id, marks=c.marks) for c in CASES])
@pytest.mark.slow
def test_an_edit_changes_the_digest_exactly_when_it_changes_the_result(tmp_path, case, caller):
    main = {"main.py": CALLERS[caller].format(case.name)}
    before, old = observe(tmp_path / "before", main | case.sections(BEFORE))
    after, new = observe(tmp_path / "after", main | case.sections(AFTER))
    reasons = {part.replace(":", " ", 1) for part in changed(before, after)}
    assert (old == new) == (case.outcome == "reused")
    assert not before.uncheckable
    if case.outcome == "reused" or case.fields.get(caller) == "reused":
        assert reasons == set()
    elif caller == "lazy":  # Source that hasn't run yet may be explained by another name.
        assert reasons
    elif case.fields.get("other reasons") == "none":
        assert reasons == {case.outcome}
    else:
        assert case.outcome in reasons
