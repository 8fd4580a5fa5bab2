"""The registry finds every adapter, and loads none that nobody has asked about."""

import ast
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from stepwell import libraries
from stepwell.libraries import adapter_for, all_facts, format_named, is_listed
from stepwell.libraries.families import FAMILIES
from stepwell.libraries.interface import Adapter

PACKAGE = Path(libraries.__file__).parent
MODULES = sorted(each.stem for each in PACKAGE.glob("adapters/[!_]*.py"))
BY_PATH = """
import importlib.util, sys
spec = importlib.util.spec_from_file_location("elsewhere", sys.argv[1] + "/__init__.py")
libraries = sys.modules["elsewhere"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(libraries)
"""
ADAPTERS_LOADED = """
print(*(m.rpartition(".")[2] for m in sys.modules if "libraries.adapters." in m))
"""


def python(code, *arguments, options=(), cwd=None):
    command = [sys.executable, *options, "-c", code, *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, cwd=cwd).stdout


def test_a_child_interpreter_loads_every_adapter_with_only_the_standard_library():
    code = f"{BY_PATH}\nprint(*(type(libraries.adapter_for(m)).__name__ for m in {MODULES}))"
    assert python(code, PACKAGE, options=["-I", "-S"]).split() == ["Adapter"] * len(MODULES)
    for path in PACKAGE.rglob("*.py"):
        ast.parse(path.read_text(), feature_version=(3, 10))


def test_adding_a_library_takes_one_file(tmp_path):
    copy = shutil.copytree(PACKAGE, tmp_path / "libraries")
    (copy / "adapters" / "novel.py").write_text(
        "from ..interface import Adapter, Traits\n"
        "ADAPTER = Adapter(classes={'Client': Traits(opaque='connection')},\n"
        "    log_folders=('runs',))\n"
    )
    code = f"""{BY_PATH}
client = type("Client", (), {{"__module__": "novel._private"}})
print(libraries.traits_of(type("Mine", (client,), {{}})).opaque)
print("runs" in libraries.all_facts("log_folders"), "runs" in libraries.loaded_facts("log_folders"))
sys.modules["novel"] = sys
print("runs" in libraries.loaded_facts("log_folders"))
"""
    assert python(code, copy).split() == ["connection", "True", "False", "True"]


def test_importing_stepwell_loads_no_adapter():
    assert not python(f"import stepwell, sys{ADAPTERS_LOADED}").split()


def test_a_reused_run_loads_no_adapter_of_a_library_that_it_does_not_use(tmp_path):
    (tmp_path / "flow.py").write_text(
        "import stepwell as sw\n"
        "@sw.step\ndef pair(): return {1, 2}\n"
        "@sw.pipeline\ndef main(): return pair()\n"
    )
    code = "import flow, stepwell, sys\nprint(stepwell.run(flow.main).steps[0].status)"
    python(code, cwd=tmp_path)
    assert python(code + ADAPTERS_LOADED, cwd=tmp_path).split() == ["reused"]


def test_a_hook_on_imports_may_ask_while_an_adapter_loads():
    code = """
import sys, types
from stepwell.libraries import adapter_for, loaded_adapters
class Asks:
    def find_spec(self, *_):
        loaded_adapters()
sys.modules["pandas"] = types.ModuleType("pandas")
sys.meta_path.insert(0, Asks())
print(adapter_for("pandas").only_stamps, "pandas" in loaded_adapters())
"""
    assert python(code).split() == ["True", "True"]


# Hooks are put into one loaded library at a time, so nothing asks for those of all.
FACTS = [
    n for n, v in vars(Adapter).items() if v == () and "Taker" not in Adapter.__annotations__[n]
]


@pytest.mark.parametrize("member", FACTS)
def test_no_fact_is_lost_by_loading_only_some_adapters(member):
    every = [*map(adapter_for, MODULES), *FAMILIES.values()]
    assert all(type(getattr(each, member)) is tuple for each in every)
    assert all_facts(member) == tuple(fact for each in every for fact in getattr(each, member))


def test_the_codecs_that_stores_hold_are_found():
    codecs = ["npy", "parquet-arrow", "parquet-pandas", "parquet-polars"]
    assert [format_named(each).codec for each in codecs] == codecs
    assert format_named("numpy") is None


def test_a_library_with_a_module_is_in_no_family():
    assert not FAMILIES.keys() & MODULES


def test_each_family_is_named_by_a_member():
    assert all(vars(each).keys() <= Adapter.__annotations__.keys() for each in FAMILIES.values())


@pytest.mark.parametrize(
    ("module", "name"), [("loguru", "Logger"), ("redis", "Redis"), ("_pandas", "DataFrame")]
)
def test_a_projects_file_that_is_named_like_a_library_holds_data(tmp_path, module, name):
    (tmp_path / f"{module}.py").write_text(f"class {name}:\n  def __init__(self, n): self.n = n")
    code = f"""
from {module} import {name} as make
from stepwell.fingerprint.values.digest import digest_value
print(*(digest_value(make(n), root="").digest for n in (1, 1, 2)))
"""
    first, same, other = python(code, cwd=tmp_path).split()
    assert first == same != other


def test_a_misspelled_member_is_refused():
    with pytest.raises(TypeError, match="Adapter has no member 'log_folder'"):
        Adapter(log_folder=("runs",))


def test_modules_lead_to_their_library():
    assert adapter_for("_duckdb") is adapter_for("duckdb.typing")
    assert adapter_for("duckdb").only_stamps
    assert adapter_for("langchain_core.prompts").reads_docstrings
    assert adapter_for("_pydev_bundle.pydev_log").has_harmless_threads
    assert adapter_for("_pydevd_bundle.pydevd_comm").has_harmless_threads
    assert vars(adapter_for("numpyro")) == vars(adapter_for("_numeric")) == {}
    assert is_listed("joblib.externals.loky.backend", "pool_modules")
    assert not is_listed("joblib.parallel", "pool_modules")
