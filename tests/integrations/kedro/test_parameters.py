import json

import pytest

from stepwell.integrations.kedro.lookups import parameter_of

pytestmark = pytest.mark.slow

AS_WRITTEN = '{"b": {"y": 1, "x": 2}, "a": 3}'
OUTER_SORTED = '{"a": 3, "b": {"y": 1, "x": 2}}'
SORTED = '{"a": 3, "b": {"x": 2, "y": 1}}'


def looks_up(options):
    return options["b"]["x"], options.get("a", 0), "c" in options


def goes_through_one(options):
    return options["a"], list(options.get("b"))


def goes_through_any(options, key="b"):
    return list(options[key])


def passes_on(options):
    return options["a"], dict(**options)


def goes_through_later(options):
    return lambda: options.items()


def gathers(*options):
    return options[0]


def looks_around(options):
    return locals()


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (looks_up, SORTED),
        (goes_through_one, OUTER_SORTED),
        (goes_through_any, OUTER_SORTED),
        (passes_on, AS_WRITTEN),
        (goes_through_later, AS_WRITTEN),
        (gathers, AS_WRITTEN),
        (looks_around, AS_WRITTEN),
        (lambda options: [*options], AS_WRITTEN),
    ],
)
def test_the_order_of_keys_is_kept_wherever_the_node_could_see_it(function, expected):
    from kedro.io import DataCatalog, MemoryDataset
    from kedro.pipeline import Node

    catalog = DataCatalog({"params:x": MemoryDataset(json.loads(AS_WRITTEN), "assign")})
    found = parameter_of(Node(function, "params:x", "out"), "params:x", catalog)
    assert json.dumps(found) == expected
