import runpy
import sys
from types import SimpleNamespace

import pytest

from stepwell.integrations.kedro.lookups import routes_of_argument, routes_of_result

WHOLE = [()]


def hook_of(tmp_path, body):
    file = tmp_path / "hooks.py"
    file.write_text(f"def part(n, q): use(q['h'])\ndef use(*_): ...\ndef hook(p):\n    {body}\n")
    return runpy.run_path(str(file))["hook"]


@pytest.mark.parametrize(
    ("body", "routes"),
    [
        ("pass", []),
        ("lib.set(p['a']['b'], p.get('c', 1))", [("a", "b"), ("c",)]),
        ("q = p['a']; lib.set(q['b'])", [("a", "b")]),
        ("part(1, p)", [("h",)]),
        ("p['a'] = 1", []),
        ("p['a'] += 1", [("a",)]),
        ("logger.info(f'{p}'); assert p", []),
        ("for k in p: mlflow.log_param(k, p[k])", []),
        ("if (n := p['a']) < 0: raise ValueError", [("a",)]),
        ("if p['a']: lib.enable()", [("a",)]),
        ("lib.set(**p)", WHOLE),
        ("lib.set(p[name])", WHOLE),
        ("lib.kept = p", WHOLE),
        ("lib.set(locals())", WHOLE),
        ("global q; q = p", WHOLE),
        ("return hook(p)", WHOLE),
    ],
)
def test_the_parts_of_an_argument_that_a_hook_uses(tmp_path, body, routes):
    assert sorted(set(routes_of_argument(hook_of(tmp_path, body), "p"))) == routes


@pytest.mark.parametrize(
    ("body", "routes"),
    [
        ("use(p.load('x')['a'])", [("a",)]),
        ("q = (p\n.load('x')); use(q['a'])", [("a",)]),
        ("use(next(map(p.load, 'x'))['a'])", WHOLE),
        ("use(eval('p.load(1)[\"a\"]'))", WHOLE),
    ],
)
def test_the_parts_of_a_result_that_its_caller_uses(tmp_path, body, routes):
    found = []

    def load(name):
        found.extend(routes_of_result(sys._getframe(1)))
        return {"a": 1}

    hook_of(tmp_path, body)(SimpleNamespace(load=load))
    assert found == routes
