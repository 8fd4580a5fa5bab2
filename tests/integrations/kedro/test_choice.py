from pathlib import Path

import pytest

from stepwell.integrations.kedro.project import choose, chosen_nodes, nested_params
from stepwell.model.errors import UsageError


def test_lists_are_given_with_commas_or_by_repeating_an_option(monkeypatch):
    monkeypatch.setenv("KEDRO_ENV", "staging")
    given = {"tags": ["a, b", "c"], "pipeline": ["two"], "load-versions": ["model:2025-01-31T09"]}
    choice = choose(Path("/p"), "one", given, {})
    assert (choice.pipelines, choice.env) == (["one", "two"], "staging")
    assert choice.filters == {"tags": ["a", "b", "c"]}
    assert choice.load_versions == {"model": "2025-01-31T09"}
    assert choose(Path("/p"), "", {"env": ["prod"]}, {})[1:3] == (["__default__"], "prod")


@pytest.mark.parametrize("entry", ["model", "model:", "model:../other"])
def test_a_load_version_needs_a_name(entry):
    with pytest.raises(UsageError, match="names no version"):
        choose(Path("/p"), "", {"load-versions": [entry]}, {})


@pytest.mark.slow
def test_parameters_nest_and_are_read_as_yaml():
    given = {"model.alpha": "1e-3", "model.layers": "[1, 2]", "name": "données"}
    assert nested_params(given) == {"model": {"alpha": 0.001, "layers": [1, 2]}, "name": "données"}
    with pytest.raises(UsageError, match="the parameter layers isn't valid YAML"):
        nested_params({"layers": "[1"})


def names(pipeline="", **given):
    from kedro.pipeline import Node, Pipeline

    def node(name, source, **more):
        return Node(lambda x: x, source, f"{name}_out", name=name, **more)

    first = Pipeline([node("load", "raw", tags="early")])
    second = Pipeline([node("fit", "load_out", namespace="ml.linear"), node("plot", "fit_out")])
    choice = choose(Path("/p"), pipeline, {k.replace("_", "-"): [v] for k, v in given.items()}, {})
    registered = {"__default__": first + second, "first": first, "second": second}
    return [each.name for each in chosen_nodes(registered, choice).nodes]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"pipeline": "first,second"}, ["load", "ml.linear.fit", "plot"]),
        ({"tags": "early,elsewhere"}, ["load"]),
        ({"namespaces": "ml"}, ["ml.linear.fit"]),
        ({"from_nodes": "ml.linear.fit"}, ["ml.linear.fit", "plot"]),
        ({"to_nodes": "plot", "from_inputs": "fit_out"}, ["plot"]),
        ({"to_outputs": "load_out"}, ["load"]),
    ],
)
def test_nodes_are_selected_as_by_kedro(given, expected):
    assert names(**given) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({"pipeline": "secnd"}, "second"),
        ({"tags": "erly"}, "early"),
        ({"namespaces": "ml.linar"}, "ml.linear"),
        ({"to_nodes": "load,plott"}, "plot"),
    ],
)
def test_a_mistyped_name_gets_a_suggestion(given, meant):
    with pytest.raises(UsageError) as caught:
        names(**given)
    assert caught.value.hint.startswith(f"Did you mean '{meant}'?")
