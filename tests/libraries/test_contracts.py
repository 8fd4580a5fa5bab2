"""What the core relies on in every adapter's options and generators, with the real library."""

import importlib
import json
from pathlib import Path

import pytest

from stepwell import libraries
from stepwell.fingerprint.generators import global_generators
from stepwell.fingerprint.options import default_options, read_options, write_options
from stepwell.libraries import adapter_for

MODULES = sorted(each.stem for each in Path(libraries.__file__).parent.glob("adapters/[!_]*.py"))
# A new adapter with options or a global generator needs its example here.
OPTIONS = {
    "matplotlib": ("lines.linewidth", 7.0),
    "numpy": ("precision", 3),
    "pandas": ("display.max_rows", 7),
    "sklearn": ("assume_finite", True),
    "torch": ("grad", False),
}
DRAWS = {"numpy": lambda numpy: numpy.random.rand(), "torch": lambda torch: torch.rand(1).item()}


def having(member):
    return [
        pytest.param(name, marks=[pytest.mark.slow] if name == "torch" else [])
        for name in MODULES
        if getattr(adapter_for(name), member)
    ]


@pytest.mark.parametrize("library", having("options"))
def test_an_option_is_written_alone_and_read_back(library):
    importlib.import_module(library)
    name, value = OPTIONS[library]
    before = read_options()[library]
    assert default_options(library).keys() == before.keys()
    assert default_options(library)[name] == before[name] != value
    try:
        write_options(library, {name: value})
        assert read_options()[library] == before | {name: value}
    finally:
        write_options(library, {name: before[name]})


@pytest.mark.parametrize("library", having("global_generators"))
def test_a_global_generator_can_be_followed_and_set(library):
    module = importlib.import_module(library)
    (kind,) = adapter_for(library).global_generators
    importlib.import_module(kind.name)
    generator = global_generators()[kind.name]

    def draw_after(entropy):
        generator.reseed(entropy * 32)
        return DRAWS[library](module)

    assert draw_after(b"a") == draw_after(b"a") != draw_after(b"b")
    state, mark = json.dumps(generator.state()), generator.mark()
    drawn = DRAWS[library](module)
    assert generator.mark() != mark
    generator.restore(json.loads(state))
    assert DRAWS[library](module) == drawn
    generator.unseed()
    assert not generator.is_seeded()
