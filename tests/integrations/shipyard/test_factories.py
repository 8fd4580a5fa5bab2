import random
import re

import pytest

from stepwell.integrations.frontend.quoting import parse_template
from stepwell.model.errors import UsageError


def commands(loader, factory, command="{0}{1}"):
    [draft] = loader.drafts(f"{{command: '{command}', task_factory: {factory}}}")
    template = parse_template(command)
    return [template.joined(item[: len(template.fields)]) for item in draft.items]


@pytest.mark.parametrize(
    ("sweep", "expected"),
    [
        ("product: [{start: 0, stop: 2, step: 1}, {start: 9, stop: 5, step: -2}]", "09 07 19 17"),
        ("product_iterables: [ab, '01']", "a0 a1 b0 b1"),
        ("product_iterables: [[ab, 1.5], [7]]", "ab7 1.57"),
        ("zip: [abc, [x, y]]", "ax by"),
        ("combinations: {iterable: abc, length: 2}", "ab ac bc"),
        ("combinations: {iterable: [AB, '01'], length: 2, replacement: yes}", "ABAB AB01 0101"),
        ("permutations: {iterable: abc, length: 2}", "ab ac ba bc ca cb"),
    ],
)
def test_sweeps(loader, sweep, expected):
    assert commands(loader, f"{{parametric_sweep: {{{sweep}}}}}") == expected.split()


def test_a_command_is_filled_as_by_str_format(loader):
    factory = "{parametric_sweep: {zip: [[7], [a b]]}}"
    assert commands(loader, factory, "{:03d} ${{X}} {!r}") == ["007 ${X} 'a b'"]
    for command, words in [("${X}", "{X} isn't"), ("{2}", "fills {0}, {1}"), ("}", "twice")]:
        with pytest.raises(UsageError) as caught:
            commands(loader, factory, command)
        assert words in str(caught.value)


@pytest.mark.parametrize(
    ("keys", "method", "parameters"),
    [
        ("integer: {start: 1, stop: 99, step: 2}", "randrange", (1, 99, 2)),
        ("beta: {beta: 3, alpha: 2}", "betavariate", (2, 3)),
        ("exponential: {lambda: 2}", "expovariate", (2,)),
        ("gamma: {alpha: 2, beta: 3}", "gammavariate", (2, 3)),
        ("gauss: {mu: 1, sigma: 0.1}", "gauss", (1, 0.1)),
        ("lognormal: {mu: 1, sigma: 0.1}", "lognormvariate", (1, 0.1)),
        ("pareto: {alpha: 2}", "paretovariate", (2,)),
        ("triangular: {high: 4, low: 1, mode: null}", "triangular", (1, 4)),
        ("triangular: {high: 4, low: 1, mode: 2}", "triangular", (1, 4, 2)),
        ("uniform: {a: 1, b: 2}", "uniform", (1, 2)),
        ("weibull: {alpha: 2, beta: 3}", "weibullvariate", (2, 3)),
    ],
)
def test_random_values_are_those_of_pythons_module(loader, keys, method, parameters):
    keys = keys if method == "randrange" else f"distribution: {{{keys}}}"
    draw = getattr(random.Random(5), method)
    expected = [str(draw(*parameters)) for _ in range(3)]
    assert commands(loader, f"{{random: {{generate: 3, seed: 5, {keys}}}}}", "{}") == expected


def test_repeated_tasks_are_not_formatted_and_differ(loader):
    [draft] = loader.drafts("{command: 'echo ${X} {', task_factory: {repeat: 3}}")
    assert not draft.recipe.is_template
    assert draft.items == [[], [2], [3]]


def test_a_custom_module_yields_the_values(loader, monkeypatch):
    source = "def generate(*names, times):\n    return ((name, times) for name in names)"
    loader.path.with_name("own_factory.py").write_text(source)
    monkeypatch.syspath_prepend(loader.path.parent)
    factory = "{custom: {module: own_factory, input_args: [a, b], input_kwargs: {times: 2}}}"
    assert commands(loader, factory) == ["a2", "b2"]


@pytest.mark.parametrize(
    ("keys", "starts", "taken"),
    [
        ("remote_path: box", [""], "a.csv in/a.csv in/b/a.csv in/b.tmp inner.csv"),
        ("remote_path: box/in", ["in"], "in/a.csv in/b/a.csv in/b.tmp inner.csv"),
        ("remote_path: box, include: ['in/*.csv']", ["in/"], "in/a.csv in/b/a.csv"),
        ("remote_path: box/in/b, include: ['in*', 'out/*']", ["in/b"], "in/b/a.csv in/b.tmp"),
        ("remote_path: box/in/, include: [a.csv]", [], ""),
        ("remote_path: box, include: ['in[/]*'], exclude: ['*a.csv']", ["in"], "in/b.tmp"),
    ],
)
def test_which_blobs_the_file_factory_asks_for_and_takes(loader, keys, starts, taken):
    blobs = f"{{storage_account_settings: data, {keys}}}"
    factory = f"{{file: {{azure_storage: {blobs}, task_filepath: file_name}}}}"
    [draft] = loader.drafts(f"{{command: a, task_factory: {factory}}}")
    source = draft.items
    assert (source.container, source.starts) == (
        "az://box@someaccount.blob.core.windows.net",
        starts,
    )
    names = ["a.csv", "in/a.csv", "in/b/a.csv", "in/b.tmp", "inner.csv"]
    listed = [name for name in names if name.startswith((*starts,))]
    assert [name for name in listed if re.fullmatch(source.matching, name)] == taken.split()
