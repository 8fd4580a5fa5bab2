"""The reuse rule, case by case, through the real command and under both observers."""

import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
from support.reuse_cases import OBSERVERS, Trial, read_cases

TABLES = {path.stem: read_cases(path) for path in Path(__file__).with_name("cases").glob("*.txt")}
QUICK = {("rule", "kernel")}


def _parameters():
    for table in sorted(TABLES):
        for observer in OBSERVERS if sys.platform == "linux" else ["python"]:
            marks = [pytest.mark.xdist_group(f"{table}-{observer}")]
            marks += [] if (table, observer) in QUICK else [pytest.mark.slow]
            if table == "pytorch" or (table, observer) == ("libraries", "python"):
                marks.append(pytest.mark.long)
            if table == "pytorch" and not find_spec("torch"):
                marks.append(pytest.mark.skip(reason="PyTorch isn't installed"))
            for case in TABLES[table]:
                name = f"{table}-{observer}-{case.name}"
                yield pytest.param(table, observer, case, id=name, marks=marks)


@pytest.fixture(scope="module")
def trial(tmp_path_factory):
    return cache(lambda table, by: Trial(tmp_path_factory.mktemp(table), TABLES[table], by))


@pytest.mark.parametrize(("table", "observer", "case"), list(_parameters()))
def test_a_change_runs_a_step_exactly_when_it_counts(trial, table, observer, case):
    trial(table, observer).check(case)
