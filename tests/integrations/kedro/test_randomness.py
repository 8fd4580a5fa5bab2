"""Nodes get their random numbers as steps do."""

import json

import pytest
from support.kedro_projects import KEDRO, ran

pytestmark = pytest.mark.slow

NODES = """
    import random
    OWN = random.Random(3)

    def load():
        return 1

    def draw(*_):
        return [random.random(), OWN.random()]

    def nodes():
        return [
            Node(load, None, "raw", name="load"),
            Node(draw, ["raw", "params:rate"], "first", name="first"),
            Node(draw, ["first", "params:rate"], "left", name="left"),
            Node(draw, ["first", "params:rate"], "right", name="right"),
        ]
"""
CATALOG = """
    "{name}": {type: json.JSONDataset, filepath: "data/{name}.json"}
"""
SEEDING = """
    import random
    from kedro.framework.hooks import hook_impl

    class Seeding:
        @hook_impl
        def before_pipeline_run(self):
            random.seed(7)

    HOOKS = (Seeding(),)
"""


def drawn(project):
    return [json.loads(project.read(f"data/{name}.json")) for name in ("first", "left", "right")]


def test_the_first_node_to_draw_has_kedros_numbers_and_each_other_its_own(project):
    project.small(NODES, CATALOG, "rate: 1", SEEDING)
    project.call(KEDRO, "run")
    kedros = drawn(project)
    project.run("-j", "2")
    ours = drawn(project)
    assert ours[0] == kedros[0]
    assert len({number for pair in ours for number in pair}) == 6
    assert not ran(project.run())

    project.write("stepwell.yaml", "compute: {__default__: {env: {WHERE: job}}}")
    assert ran(project.run("-j", "1", "-p", "rate=2")) >= {"first", "left", "right"}
    assert drawn(project) == ours

    project.edit("src/app/settings.py", "seed(7)", "seed(8)")
    project.run("-p", "rate=2")
    assert not {pair[0] for pair in drawn(project)} & {pair[0] for pair in ours}
