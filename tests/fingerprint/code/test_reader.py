"""A fingerprint names what it holds. tests/reuse/cases/code has the edits that change one."""

import importlib
import sys

import pytest
from support.code_sandbox import changed, observe, reader_for, sandbox, write

from stepwell.fingerprint.code.probe import MutationProbe
from stepwell.model.reads import Uncheckable
from stepwell.model.records import Reason
from stepwell.reuse.wording import sentence, uncheckable_note


def probe_of(code):
    return MutationProbe(None if code.is_blind else code.watched)


def fingerprint_of(root, text, import_reads=None, *, pinned=True, **files):
    with sandbox(root, {"main.py": text, **files}, pinned=pinned) as project:
        return reader_for(project, import_reads).fingerprint(importlib.import_module("main").run)


def test_parts_and_sources_are_named_for_what_they_hold(tmp_path):
    helpers = "FACTOR = 'hunter2'\ndef scale(x):\n    return x * FACTOR\ndef other(): pass\n"
    main = "import helpers\ndef run(): return helpers.scale(2)\n"
    found, _ = observe(tmp_path, {"main.py": main, "helpers.py": helpers})
    assert set(found.parts) == {"code:main.run", "code:helpers.scale", "global:helpers.FACTOR"}
    assert found.sources["code:helpers.scale"] == "def scale(x):\n    return x * FACTOR\n"
    assert "hunter2" not in repr(found.sources)


def test_steps_that_reach_each_other_have_different_fingerprints(tmp_path):
    with sandbox(tmp_path, {"main.py": "def a(): b()\ndef b(): a()"}) as project:
        main, reader = importlib.import_module("main"), reader_for(project)
        assert reader.fingerprint(main.a).parts != reader.fingerprint(main.b).parts


def test_partials_closures_and_instances_differ_by_what_they_hold(tmp_path):
    text = """
        from functools import partial
        def make(k): return lambda: k
        class C:
            def __init__(self, k): self.k = k
            def __call__(self): return self.k
        def all_with(k): return [make(k), partial(make, k), C(k), C(k).__call__, partial(max, k)]
    """
    with sandbox(tmp_path, {"main.py": text}) as project:
        main, reader = importlib.import_module("main"), reader_for(project)
        for one, same, other in zip(*map(main.all_with, (1, 1, 2)), strict=True):
            assert reader.fingerprint(one).parts == reader.fingerprint(same).parts
            assert reader.fingerprint(one).parts != reader.fingerprint(other).parts


def test_loading_a_plain_module_does_not_change_the_fingerprint(tmp_path):
    helpers = "import math as m\nfrom other import g\nK = {'a': 1}\ndef f(x=2): return g(m.e, K)"
    files = {"helpers.py": helpers, "other.py": "def g(*x): pass"}
    step = "def run():\n    from helpers import f\n    return f()"
    lazy = fingerprint_of(tmp_path / "a", step, **files)
    assert lazy.parts == fingerprint_of(tmp_path / "b", f"import helpers\n{step}", **files).parts


def test_libraries_are_those_that_reachable_code_uses(tmp_path):
    text = """
        import json, msgspec, packaging.version, pytest
        from blake3 import blake3
        import stepwell
        pytest.register_assert_rewrite("nothing")
        def unused(): return msgspec
        def run():
            try:
                import not_installed.sub
            except ImportError:
                return packaging.version.Version, blake3, json, stepwell
    """
    assert fingerprint_of(tmp_path, text).modules == {"packaging", "blake3", "not_installed"}


def test_docstrings_and_annotations_count_where_a_library_makes_prompts_of_them(tmp_path):
    text = "def tool(x: {}): {!r}\ndef run():\n  import dspy\n  return dspy.Tool(tool)"
    first, *others = (
        fingerprint_of(tmp_path / "".join(each), text.format(*each))
        for each in [("int", "a"), ("int", "b"), ("str", "a")]
    )
    assert [changed(first, each) for each in others] == [{"code:main.tool"}] * 2


def test_a_package_whose_metadata_lists_no_files_counts_as_code_and_as_a_library(tmp_path):
    files = {"lib.py": "K = 1", "lib-1.0.dist-info/METADATA": "Version: 1.0"}
    found = fingerprint_of(tmp_path, "import lib\ndef run(): return lib.K", **files)
    assert "global:lib.K" in found.parts
    assert found.modules == {"lib"}


def test_a_module_used_as_a_value_is_covered(tmp_path):
    found = fingerprint_of(
        tmp_path, "import a, b\ndef run(): return a, b.K", **{"a.py": "", "b.py": "K=1"}
    )
    assert found.covered == {"a"}


def test_paths_are_mentioned(tmp_path):
    text = """
        from pathlib import Path
        CONFIG = {"data": Path("data/x.csv")}
        def run(): return CONFIG, "select * from 'y.parquet'"
    """
    assert {"data/x.csv", "y.parquet"} <= set(fingerprint_of(tmp_path, text).mentioned)


@pytest.mark.parametrize("loaded", [True, False])
def test_named_definitions_and_whole_modules(tmp_path, loaded):
    def digests(folder, method, other):
        text = f"class C:\n  def m(self): return {method}\ndef other(): return {other}"
        with sandbox(tmp_path / folder, {"models.py": text}) as project:
            if loaded:
                importlib.import_module("models")
            reader = reader_for(project)
            found = [reader.fingerprint_named([("models", name)]) for name in ("C", "")]
            assert ("models" in sys.modules) == loaded
            return found

    first, second, third = digests("a", 1, 1), digests("b", 2, 1), digests("c", 1, 2)
    assert changed(first[0], second[0]) == changed(first[1], second[1]) == {"code:models.C.m"}
    assert changed(first[0], third[0]) == set()
    assert changed(first[1], third[1]) == {"code:models.other"}


def test_missing_names_have_stable_fingerprints(tmp_path):
    files = {"models.py": "def make():\n  class Local: pass", "broken.py": "def ("}
    names = [("models", "Gone"), ("models", "make.<locals>.Local"), ("gone.sub", "C")]
    with sandbox(tmp_path, files) as project:
        named = reader_for(project).fingerprint_named(names)
        assert set(named.parts) == {"code:models.Gone", "code:models.make", "code:gone.sub"}
        missing = reader_for(project).fingerprint_named([("gone", "")])
        assert missing.parts == reader_for(project).fingerprint_named([("gone", "")]).parts
        assert set(reader_for(project).fingerprint_named([("broken", "")]).parts) == {"code:broken"}
        write(tmp_path, {"gone.py": ""})
        importlib.invalidate_caches()
        assert missing.parts != reader_for(project).fingerprint_named([("gone", "")]).parts


CLIENT = """
import os, threading
class Client:
    def __init__(self, threshold):
        self.threshold = threshold
        self.state = threading.local()
        self.state.url = os.environ["SERVICE_URL"]
CLIENT = Client(int(os.environ["limit".upper()]))
def run(): return CLIENT
"""


def test_an_opaque_global_counts_by_its_data_and_the_variables_behind_it(tmp_path, monkeypatch):
    def with_variables(url, limit):
        monkeypatch.setenv("SERVICE_URL", url)
        monkeypatch.setenv("LIMIT", limit)
        return fingerprint_of(tmp_path, CLIENT)

    first = with_variables("a", "1")
    assert not first.uncheckable
    assert changed(first, with_variables("a", "1")) == set()
    assert changed(first, with_variables("b", "1")) == {"global:main.CLIENT"}
    assert changed(first, with_variables("a", "2")) == {"global:main.CLIENT"}


def test_recorded_reads_count_for_their_own_statement(tmp_path, monkeypatch):
    text = "import queue\nA = queue.Queue()\nB = queue.Queue(\n)\ndef run(): return B"
    reads = {"main": [(2, "env", "FOR_A"), (2, "clock", "date.today"), (3, "env", "FOR_B")]}
    first = fingerprint_of(tmp_path, text, reads)
    monkeypatch.setenv("FOR_A", "1")
    assert changed(first, fingerprint_of(tmp_path, text, reads)) == set()
    monkeypatch.setenv("FOR_B", "1")
    assert changed(first, fingerprint_of(tmp_path, text, reads)) == {"global:main.B"}
    assert not first.uncheckable
    connected = fingerprint_of(tmp_path, text, {"main": [(4, "connection", "db:5432")]})
    assert connected.uncheckable == (Uncheckable("connection", "db:5432"),)


def test_a_file_that_is_open_in_a_global_counts_unless_it_is_written(tmp_path):
    text = """
        import os
        DATA = open(os.path.join("data", "x.txt"))
        LOG = open("log.txt", "a")
        def run(): return DATA, LOG
    """

    def with_files(data, log):
        with sandbox(tmp_path, {"main.py": text, "data/x.txt": data, "log.txt": log}) as project:
            main = importlib.import_module("main")
            with main.DATA, main.LOG:
                found = reader_for(project).fingerprint(main.run)
                assert found.descriptors == {main.DATA.fileno(), main.LOG.fileno()}
                return found

    first = with_files("1", "1")
    assert changed(first, with_files("1", "2")) == set()
    assert changed(first, with_files("2", "2")) == {"global:main.DATA"}


def test_an_opaque_global_that_no_statement_explains_is_uncheckable(tmp_path):
    text = "exec('G = (x for x in [1])')\ndef run(): return G"
    assert fingerprint_of(tmp_path, text).uncheckable == (Uncheckable("value", "main.G"),)


@pytest.mark.parametrize("import_reads", [None, {"main": [(2, "env", "TOKEN")]}])
def test_only_digests_of_secrets_are_concealed(tmp_path, monkeypatch, import_reads):
    monkeypatch.setenv("TOKEN", "correct horse")
    text = (
        "import os\nH = {'a': 'Bearer ' + os.environ['TOK' + 'EN']}\nK = 'x'\nrun = lambda: (H, K)"
    )
    concealed = []
    with sandbox(tmp_path, {"main.py": text}) as project:
        run = importlib.import_module("main").run
        plain = reader_for(project, import_reads).fingerprint(run)
        salted = reader_for(project, import_reads, lambda text: concealed.append(text) or "salted")
        assert changed(plain, salted.fingerprint(run)) == {"global:main.H"}
    assert len(concealed) == 1


def test_what_else_is_in_the_environment_changes_nothing(tmp_path, monkeypatch):
    text = "import os\nLOG = os.environ['LOG']\nMODEL = 'resnet-fifty'\nrun = lambda: (LOG, MODEL)"
    monkeypatch.setenv("LOG", str(tmp_path / "log.txt"))
    first = fingerprint_of(tmp_path, text)
    (tmp_path / "log.txt").touch()
    monkeypatch.setenv("MODEL", "resnet-fifty")
    assert changed(first, fingerprint_of(tmp_path, text)) == set()


def test_an_object_that_fails_when_looked_at_counts_by_its_statement(tmp_path):
    text = """
        class Proxy:
            def __getattribute__(self, name): raise OSError
        G = [Proxy(), {}]
        def run(): return G
    """
    one, two = (fingerprint_of(tmp_path / str(n), text.format(n)) for n in (1, 2))
    assert changed(one, two) == {"global:main.G"}
    assert probe_of(one)()


def test_code_that_was_edited_after_its_import_counts_as_it_was_loaded(tmp_path, monkeypatch):
    # With a .pyc and no source that parses, all of the module's top level would count too.
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def loaded_then_edited(folder, loaded, edited):
        with sandbox(tmp_path / folder, {"main.py": loaded}, pinned=False) as project:
            run = importlib.import_module("main").run
            write(project.root, {"main.py": edited})
            return reader_for(project).fingerprint(run).parts

    old, new = "def run(): return 1", "def run(): return 2"
    mixed = loaded_then_edited("a", old, new)
    assert mixed != loaded_then_edited("b", new, new)
    assert mixed == loaded_then_edited("c", old, "not ( Python")
    assert loaded_then_edited("d", old, f"# moved\n{old}") == loaded_then_edited("e", old, old)


def test_a_seed_that_was_removed_after_the_import_still_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    plain = "import time\ndef run(): pass"
    with sandbox(tmp_path / "a", {"main.py": f"{plain}\ntime.tzset()"}, pinned=False) as project:
        run = importlib.import_module("main").run
        write(project.root, {"main.py": plain})
        found = reader_for(project).fingerprint(run)
    assert changed(found, fingerprint_of(tmp_path / "b", plain)) == {"code:main.<module>"}


def test_long_chains_need_no_recursion(tmp_path):
    calls = "".join(f"def f{n}(): return f{n + 1}()\n" for n in range(1100))
    text = f"{calls}def run(x): return f0() {'+ x' * 400}"
    assert len(fingerprint_of(tmp_path, text).parts) == 1101


MUTATIONS = {
    "list": ("G = []", "G.append(1)"),
    "nested": ("G = {'a': [{}]}", "G['a'][0]['k'] = 1"),
    "rebound": ("G = 1", "global G; G = 2"),
    "new global": ("", "global G; G = 2"),
    "instance": ("class C: pass\nG = C()", "G.k = 1"),
    "class": ("class C: k = 1", "C.k += 1"),
    "default": ("def g(seen=[]): seen.append(1)", "g()"),
    "cell": ("def make(n):\n  def g():\n    nonlocal n; n += 1\n  return g\nG = make(0)", "G()"),
    "other module": ("import other", "other.K = 2"),
    "array": ("import numpy\nG = numpy.zeros(3)", "G[0] = 1"),
    "generator": ("import random\nG = random.Random(0)", "G.random()"),
    "counter": ("import collections\nG = collections.Counter()", "G['a'] += 1"),
}


@pytest.mark.parametrize("case", MUTATIONS)
def test_the_probe_sees_a_mutation(tmp_path, case):
    files = {"main.py": "{}\ndef run():\n  {}".format(*MUTATIONS[case]), "other.py": "K = 1"}
    with sandbox(tmp_path, files) as project:
        run = importlib.import_module("main").run
        mutated = probe_of(reader_for(project).fingerprint(run))
        assert not mutated()
        run()
        assert mutated()


def test_the_probe_lets_ordinary_use_pass(tmp_path):
    text = """
        import dataclasses, enum, functools, logging, pathlib, re, pandas, pydantic
        @dataclasses.dataclass
        class C:
            k: int = 1
        class M(pydantic.BaseModel):
            k: int = 1
        class E(enum.Enum):
            A = 1
        G = {"c": C(), "p": pathlib.Path("x"), "r": re.compile("a"), "log": logging.getLogger("g")}
        FRAME = pandas.DataFrame({"a": [1]})
        @functools.cache
        def g(): return 1
        def run():
            G["log"].debug("x")
            return vars(G["c"]), G["p"].name, g(), E(1), FRAME["a"].sum(), M().k
    """
    with sandbox(tmp_path, {"main.py": text}) as project:
        run = importlib.import_module("main").run
        mutated = probe_of(reader_for(project).fingerprint(run))
        run()
        assert not mutated()


@pytest.mark.parametrize("state", ["G = (x for x in 'ab')", "G = list(range(50_000))"])
def test_the_probe_assumes_a_change_where_it_cannot_look(tmp_path, state):
    assert probe_of(fingerprint_of(tmp_path, f"{state}\ndef run(): return G"))()


def test_an_import_from_a_computed_folder_is_explained(tmp_path):
    text = "import sys\ndef run(folder):\n  sys.path.append(folder)\n  import vendored"
    (unsure,) = fingerprint_of(tmp_path, text).uncheckable
    note = uncheckable_note(unsure)
    assert "it imports vendored" in note
    assert "Change sys.path at the top of the file" in note


def test_a_seed_at_import_is_explained(tmp_path):
    text = "import random\nrandom.Random.seed(random.Random(), {})\ndef run(): pass"
    (part,) = changed(*(fingerprint_of(tmp_path / str(n), text.format(n)) for n in (1, 2)))
    reason = Reason(*part.split(":"), "changed")
    assert sentence(reason) == "what main does at import changed"
