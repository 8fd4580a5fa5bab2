import collections
import functools
import logging
import os
import pickle
import queue
import random
import socket
import sqlite3
import subprocess
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import value_samples
from support.value_samples import FAMILIES, Box, Colour, Frozen, Word, adder

from stepwell.fingerprint.values.digest import digest_value
from stepwell.model.errors import UnhashableError


def digest(value, root="/a/proj", **options):
    return digest_value(value, root=root, **options).digest


def python(code, cwd=None, **env):
    env = {**os.environ, "PYTHONPATH": str(Path(value_samples.__file__).parents[1]), **env}
    command = [sys.executable, *code] if isinstance(code, list) else [sys.executable, "-c", code]
    return subprocess.check_output(command, env=env, cwd=cwd, text=True).split()


def test_different_values_have_different_digests():
    alike = collections.defaultdict(list)
    for family in FAMILIES:
        for value in family():
            alike[digest(value)].append(value)
    assert [values for values in alike.values() if len(values) > 1] == []


def test_another_process_agrees():
    code = """
from support.value_samples import FAMILIES
from stepwell.fingerprint.values.digest import digest_value
print(*(digest_value(value, root="").digest for family in FAMILIES for value in family()))
"""
    values = [value for family in FAMILIES for value in family()]
    theirs = zip(values, python(code, PYTHONHASHSEED="7"), strict=True)
    assert [value for value, expected in theirs if digest(value) != expected] == []


def test_plain_objects_import_no_library():
    code = """
import sys, decimal
from stepwell.fingerprint.values.digest import digest_value
digest_value((decimal.Decimal(1), {1}), root="/a")
print(*sys.modules)
"""
    assert not {"numpy", "pandas", "pyarrow", "polars", "cloudpickle"} & set(python(code))


LEAVES = st.sampled_from([None, 0, 1, True, False, 0.0, -0.0, 1.0, "", "a", "list", b"", b"a"])
NESTED = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(LEAVES, inner, max_size=2)
        | inner.map(Box)
    ),
    max_leaves=5,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=50)
@given(st.lists(NESTED, min_size=2, max_size=10))
def test_digests_are_equal_exactly_when_reprs_are(values):
    pairs = {(repr(value), digest(value)) for value in values}
    assert len(pairs) == len({text for text, _ in pairs}) == len({found for _, found in pairs})


@pytest.mark.parametrize(
    "make",
    [
        lambda: "".join(["a", "b"]),
        lambda: tuple(range(3)),
        lambda: Frozen(frozenset([Path("a")])),
        lambda: np.dtype([("a", "f8")]),
        lambda: pd.Timestamp("2024-01-01", tz="UTC"),
    ],
)
def test_sharing_an_immutable_value_does_not_count(make):
    assert digest([make()] * 2) == digest([make(), make()])


@pytest.mark.parametrize("make", [list, dict, set, lambda: Box(1), lambda: np.zeros(1)])
def test_sharing_a_mutable_value_counts(make):
    one, other = make(), make()
    assert len({digest([one, other, last]) for last in (one, other, make())}) == 3


def test_the_order_of_a_set_does_not_count():
    assert list({0, 8}) != list({8, 0})
    assert digest({0, 8}) == digest({8, 0})
    assert digest({0, 8.0}) == digest({8.0, 0})


class Vertex:
    def __init__(self, name):
        self.name = name
        self.neighbours = set()


def test_a_dense_graph_of_sets():
    def graph(seed, last):
        names = [*range(24), last]
        random.Random(seed).shuffle(names)
        vertices = {Vertex(name) for name in names}
        for vertex in vertices:
            vertex.neighbours = vertices - {vertex}
        return vertices

    assert digest(graph(1, "x")) == digest(graph(2, "x")) != digest(graph(1, "y"))


def test_any_depth_and_any_amount_of_sharing():
    def tower(base, height, storey):
        return functools.reduce(lambda below, _: storey(below), range(height), base)

    assert digest(tower(1, 3000, Box)) != digest(tower(2, 3000, Box))
    assert digest(tower(1, 200, lambda x: (x, x))) != digest(tower(2, 200, lambda x: (x, x)))


class Forgetful:
    def __init__(self, kept, hidden):
        self.kept, self.hidden = kept, hidden

    def __getstate__(self):
        return {"kept": self.kept}

    @functools.cached_property
    def loaded(self):
        return self.kept


def test_state_hidden_from_pickle_counts_only_for_a_live_object():
    assert digest(Forgetful(1, 1)) != digest(Forgetful(1, 2))
    value = Forgetful(1, socket.socket)
    assert digest(value, stored=True) == digest(pickle.loads(pickle.dumps(value)))
    assert digest(value, stored=True) != digest(Forgetful(2, 1), stored=True)


def test_only_a_librarys_cached_properties_are_left_out():
    import ipaddress

    network, own = ipaddress.ip_network("192.0.2.0/24"), Forgetful(1, 1)
    before = digest(network), digest(own)
    assert (network.hostmask, own.loaded) == (ipaddress.ip_address("0.0.0.255"), 1)
    assert digest(network) == before[0]
    assert digest(own) != before[1]


def test_a_lambda_counts_with_the_globals_that_it_uses():
    def made(source="lambda x: [x * factor + helpers.offset for _ in x]", **changes):
        helpers = types.ModuleType("helpers")
        settings = {"factor": 1, "offset": 1, "unused": 1, **changes}
        vars(helpers).update(settings)
        return digest(eval(source, {"__name__": "mine", "helpers": helpers, **settings}))

    assert len({made(), made(factor=2), made(offset=2)}) == 3
    assert made() == made(unused=2)
    assert made("lambda: 1") == made("\n\n(lambda:   1)")


def test_the_global_generators_seed_does_not_count():
    before = digest([random.random, random.choice, np.random.rand])
    random.random(), np.random.rand()
    assert digest([random.random, random.choice, np.random.rand]) == before


def test_definitions_and_modules_are_reported():
    value = [Box(Colour.RED), Box(adder), np.zeros(1), Path("a"), len, value_samples.cached]
    found = digest_value(value, root="")
    own = [item for item in found.definitions if item.__module__ == "support.value_samples"]
    assert own == [Box, Colour, adder, value_samples.cached]
    assert found.modules == {"support", "numpy"}


def test_a_script_is_named_by_its_file_even_if_python_has_that_name(tmp_path):
    (tmp_path / "sched.py").write_text("""
from stepwell.fingerprint.values.digest import digest_value
class Model: ...
found = digest_value(Model(), root="")
print(found.digest, found.definitions == (Model,), *found.modules)
""")
    run = python(["sched.py"], cwd=tmp_path)
    assert run == python("import sched", cwd=tmp_path)
    assert run[1:] == ["True", "sched"]


def test_a_substitute_stands_in():
    def substitute(value):
        return "box" if isinstance(value, Box) else None

    one, other = ({"a": Frozen(Box(content))} for content in (1, (x for x in "a")))
    assert digest(one, substitute=substitute) == digest(other, substitute=substitute)
    assert digest(Box(1), substitute=substitute) != digest("box")


HOLDERS = [
    lambda text: text,
    lambda text: text.encode(),
    Word,
    Path,
    np.str_,
    lambda text: {text: [text] * 20},
    lambda text: {text, "/b", "m"},
    lambda text: Box(f"sqlite:///{text}"),
    lambda text: adder(text),
    lambda text: np.array(["a", text]),
    lambda text: np.array([text.encode()]),
    lambda text: np.array([(1, text)], [("n", "i4"), ("path", "O")]),
    lambda text: pd.DataFrame({"path": [None, text]}, index=["a", text]),
    lambda text: pd.Series([text], dtype="category"),
    lambda text: pl.DataFrame({"path": [[text]]}),
    lambda text: pa.table({"path": [{"x": text}]}),
]


@pytest.mark.parametrize("hold", HOLDERS)
def test_paths_count_relative_to_the_root(hold):
    here = digest_value(hold("/a/proj/data.csv"), root="/a/proj")
    assert here.contains_root
    assert here.digest == digest(hold("/other place (2)/data.csv"), root="/other place (2)/")
    assert here.digest not in (digest(hold("/a/proj/more.csv")), digest(hold("/data.csv")))

    beside = digest_value(hold("/a/proj2/data.csv"), root="/a/proj")
    assert not beside.contains_root
    assert beside.digest == digest(hold("/a/proj2/data.csv"), root="/elsewhere")


@pytest.mark.parametrize("text", ["/mnt{}/x", "https://host{}/x", "{}.bak/x", "{} copy/x"])
def test_a_lookalike_of_the_root_counts_as_it_is(text):
    assert digest(text.format("/a/proj")) != digest(text.format("/b/proj"), root="/b/proj")


def test_odd_roots():
    assert not digest_value("/data.csv", root="/").contains_root
    assert digest_value("saved in /a/proj.", root="/a/proj").contains_root
    odd = os.fsdecode(b"/a/\xff")
    assert digest([odd, b"/a/\xff/x"], root=odd) == digest(["/a/proj", b"/a/proj/x"])


@pytest.mark.parametrize("hold", HOLDERS)
def test_secrets_are_noticed(hold):
    value = hold("key=s3cret!")
    assert digest_value(value, root="", secrets=["other", "s3cret"]).contains_secret
    assert not digest_value(value, root="", secrets=["other", ""]).contains_secret


def test_loggers_and_locks_count_by_kind_and_name():
    logger, lock = logging.getLogger("one"), threading.Lock()
    found = digest_value(Box([logger, lock, 1]), root="")
    with (held := threading.Lock()):
        assert found.digest == digest(Box([logger, held, 1]))
    assert found.digest != digest(Box([logging.getLogger("two"), lock, 1]))
    assert found.digest != digest(Box([logger, lock, 2]))


def test_what_is_no_data_is_refused_with_its_place():
    with ExitStack() as stack:
        resources = [open(__file__), socket.socket(), ThreadPoolExecutor()]  # noqa: SIM115
        resources.append(closing(sqlite3.connect(":memory:")))
        values = [*map(stack.enter_context, resources), queue.Queue(), threading.Thread()]
        for value in (*values, (x for x in "a"), os.environ):
            with pytest.raises(UnhashableError) as caught:
                digest({"a": [0, Box(value)]})
            assert caught.value.message.startswith("value['a'][1].content (")
            assert type(value).__name__ in caught.value.message


class Unwilling:
    def __reduce__(self):
        raise RuntimeError("not today")


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (Unwilling(), "not today"),
        (value_samples, "all of the module"),
        (np.frompyfunc(adder, 1, 1), "neither a name"),
    ],
)
def test_what_cannot_be_seen_whole_is_refused(value, cause):
    with pytest.raises(UnhashableError, match=cause):
        digest(value)
