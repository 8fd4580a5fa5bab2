import math
import posixpath
import re

from hypothesis import example, given, settings
from hypothesis import strategies as st

from stepwell.integrations.mlflow.entries import fit_keys, fit_number, fit_steps, fit_text

_PIECES = st.sampled_from(["a", "/", ".", "..", "@", "_", " ", "é" * 60, "x" * 247, "\udcff", "\n"])


@settings(max_examples=200, deadline=None, database=None, derandomize=True)
@given(st.sets(st.lists(_PIECES, max_size=6).map("".join), max_size=6))
@example({"x" * 247 + "/..a", "x" * 248 + "/.a", "x" * 249 + "/a"})
def test_any_names_become_distinct_keys_that_mlflow_takes(names):
    fitted = fit_keys({name: name for name in names})
    assert set(fitted.values()) == names
    for key in fitted:
        assert re.fullmatch(r"[/\w.\- :]+", key) and len(key.encode()) <= 250
        assert posixpath.normpath(key) == key != "." and not key.startswith(("..", "/"))


def test_a_legal_name_keeps_its_key():
    fitted = fit_keys({"top@5": 1, "top_5": 2, "val/loss": 3, "точность %": 4})
    assert fitted == {"top_5-5b0eb531": 1, "top_5": 2, "val/loss": 3, "точность _": 4}


def test_values():
    assert fit_text("x" * 9000) == "x" * 4997 + "..."
    assert fit_text("a\0\udcff") == "a\\0\\udcff"
    assert [fit_number(each) for each in (True, 10**400, -(10**400))] == [1, math.inf, -math.inf]
    assert fit_steps([10, 20.0, -1]) == [10, 20, -1]
    for odd in (0.5, math.nan, math.inf, 2**63):
        assert fit_steps([7, odd]) == [0, 1]
