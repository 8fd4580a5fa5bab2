import os

import pytest

from stepwell.execute.resources import resource_variables
from stepwell.observe.machine import value_of
from stepwell.observe.variables import summarise, values_of


@pytest.mark.parametrize("subject", ["os.environ", "O*"])
def test_a_tasks_share_of_the_machine_is_no_part_of_the_whole_environment(subject):
    granted = resource_variables(threads=1, gpus=["0"], chosen={})
    assert value_of(subject, {"OWN": "1"} | granted) == "OWN=1"


def test_harmless_names_are_dropped_and_a_family_stands_for_many():
    names = ["HOME", "GITHUB_SHA", "HF_TOKEN", "MAX_TOKENS", *(f"TOOL_{n}" for n in "ABCD")]
    assert summarise(names).split() == ["MAX_TOKENS", "TOOL_*"]


@pytest.mark.parametrize(
    ("subject", "environ", "expected"),
    [
        ("TOOL_*", {"TOOL_RATE": "1", "TOOL_TOKEN": "x", "OTHER": "2"}, {"TOOL_RATE": "1"}),
        ("*", {"RATE": "", "TERM": "xterm", "TZ": "Asia/Tokyo"}, {"RATE": ""}),
        ("TZ", {"TZ": "Etc/UTC"}, {}),
        ("TZ", {"TZ": "Asia/Tokyo"}, {"TZ": "Asia/Tokyo"}),
        ("@sort", {"LANG": "C.UTF-8"}, {}),
        ("@sort", {"LANG": "sv_SE.UTF-8", "RATE": "1"}, {"LC_COLLATE": "sv_SE"}),
        ("@true", {"LANG": "sv_SE.UTF-8", "TZ": "Asia/Tokyo"}, {}),
    ],
)
def test_a_subject_covers_the_variables_that_may_count(subject, environ, expected):
    assert values_of(subject, {"PATH": os.defpath, "TZ": "UTC"} | environ, "/") == expected
