from datetime import timedelta

import pytest

from stepwell.model.errors import UsageError
from stepwell.model.options import Options
from stepwell.model.units import format_seconds


@pytest.mark.parametrize(
    ("written", "seconds"),
    [
        ("P0D", 0),
        ("P30D", 30 * 86400),
        ("PT1M30S", 90),
        ("1h 30m", 5400),
        ("250ms", 0.25),
        ("1.5", 1.5),
        (2, 2),
        (timedelta(hours=1), 3600),
    ],
)
def test_lengths_of_time(written, seconds):
    assert Options().changed({"max_age": written}).max_age == seconds


def test_lengths_of_time_are_shown_briefly():
    shown = [format_seconds(each) for each in (0.25, 1, 1.25, 61, 3600, 90061)]
    assert shown == ["250ms", "1s", "1.2s", "1m1s", "1h", "1d1h"]


@pytest.mark.parametrize(
    "given",
    [
        {"max_age": "soon"},
        {"max_age": "P"},
        {"max_age": -1},
        {"timeout": 0},
        {"retries": True},
        {"cache": "False"},
        {"max_parallel": 0},
        {"allow_failures": 1.5},
        {"tags": [1]},
        {"name": " "},
    ],
)
def test_a_wrong_option_is_named(given):
    with pytest.raises(UsageError, match=f"^{min(given)}="):
        Options().changed(given)


@pytest.mark.parametrize(("share", "allowed"), [(1, 1), (1.0, 100), (0.29, 29), (0.009, 0)])
def test_allowed_failures_are_a_count_or_a_fraction(share, allowed):
    assert Options().changed({"allow_failures": share}).failures_allowed(100) == allowed
