import importlib
import importlib.metadata

import pytest
from support.code_sandbox import write

from stepwell.fingerprint.distributions import InstalledLibraries


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


def install(site, name, version, *requirements, provides=None, **extra_files):
    metadata = [f"Name: {name}", f"Version: {version}"]
    metadata += [f"Requires-Dist: {each}" for each in requirements]
    files = {"METADATA": "\r\n".join(metadata), "RECORD": f"{provides or name + '/a.py'},,\n"}
    write(site / f"{name}-0.dist-info", files | extra_files)


def versions(*modules):
    importlib.invalidate_caches()
    reads = InstalledLibraries().reads(modules)
    assert all(InstalledLibraries().state(read.subject) == read.state for read in reads)
    return {read.subject: read.state for read in reads}


def test_real_distributions_and_their_requirements():
    found = versions("sklearn.linear_model", "os", "stepwell")
    assert {"scikit-learn", "numpy", "scipy", "joblib"} <= found.keys()
    assert "pytest" not in found
    numbers = {name: each.partition(" (")[0] for name, each in found.items()}
    assert numbers == {name: importlib.metadata.version(name) for name in found}
    assert "edited" not in str(found) and found["numpy"] == numbers["numpy"]


def test_markers_extras_and_cycles(site):
    wanted = ["Mid_Dle[Fast] (>=1)", "old; python_version < '3'", "docs; extra == 'docs'"]
    install(site, "top", "1", *wanted, "lacking; python_version > '3'")
    install(site, "mid_dle", "2", "top", "speed; extra == 'fast'", "docs; extra == 'docs'")
    install(site, "speed", "3")
    assert versions("top") == {"top": "1", "mid-dle": "2", "speed": "3", "lacking": "absent"}


def test_namespace_packages_and_single_files(site):
    install(site, "cloud_a", "1", provides="cloud/a/x.py")
    install(site, "cloud_b", "2", provides="cloud/b/x.py")
    install(site, "cloudy", "3", provides="cloudy.py")
    assert versions("cloud") == {"cloud-a": "1", "cloud-b": "2"}
    assert versions("cloudy") == {"cloudy": "3"}


def test_metadata_that_an_upgrade_left_behind(site):
    install(site, "lib", "1")
    write(site / "lib-2.dist-info", {"METADATA": "Version: 2", "RECORD": "lib/a.py,,"})
    assert versions("lib") == {"lib": "1 or 2"}


def test_egg_info(site):
    install(site, "needed", "2")
    requires = "[:python_version > '3']\nneeded\n\n[test]\npytest\n"
    files = {"PKG-INFO": "Version: 1", "top_level.txt": "legacy\n", "requires.txt": requires}
    write(site / "Old_Style.egg-info", files)
    write(site, {"flat-3-py3.11.egg-info": "Name: flat\nVersion: 3"})
    assert versions("legacy", "flat") == {"old-style": "1", "needed": "2", "flat": "3"}


def test_direct_installs_count_by_commit_or_content(site):
    def installed(origin, record):
        install(site, "lib", "1", **{"direct_url.json": origin, "RECORD": f"lib/a.py,{record},1"})
        return versions("lib")["lib"]

    assert installed('{"vcs_info": {"commit_id": "abc"}}', "") == "1 (abc)"
    assert installed('{"url": "file:///a"}', "x") == installed('{"url": "file:///b"}', "x")
    assert installed('{"url": "file:///a"}', "x") != installed('{"url": "file:///a"}', "y")


def test_a_module_that_is_absent_or_has_no_metadata(site):
    assert versions("bare") == {"bare (module)": "absent"}
    write(site, {"bare/__init__.py": "K = 1"})
    first = versions("bare")
    write(site, {"bare/__init__.py": "K = 2"})
    assert len({"absent", *first.values(), *versions("bare").values()}) == 3
