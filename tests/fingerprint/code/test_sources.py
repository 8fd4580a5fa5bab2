"""The text that is fingerprinted is the text that runs."""

import importlib
import os
import py_compile

from support.code_sandbox import reader_for, sandbox, write

from stepwell.fingerprint.code.sources import forget_sources, loaded_sources


def test_a_stale_pyc_is_ignored_and_none_is_written(tmp_path):
    write(tmp_path, {"old.py": "K = 1"})
    os.utime(tmp_path / "old.py", (1, 1))
    cached = py_compile.compile(str(tmp_path / "old.py"))
    with sandbox(tmp_path, {"old.py": "K = 2", "new.py": ""}):
        os.utime(tmp_path / "old.py", (1, 1))
        assert importlib.import_module("old").K == 2
        importlib.import_module("new")
        assert set(loaded_sources()) == {str(tmp_path / "old.py"), str(tmp_path / "new.py")}
    assert list(map(str, tmp_path.rglob("*.pyc"))) == [cached]


def test_a_lazy_import_gets_the_text_that_was_fingerprinted(tmp_path):
    files = {"main.py": "def run():\n  import late\n  return late.K", "late.py": "K = 1"}
    with sandbox(tmp_path, files) as project:
        run = importlib.import_module("main").run
        reader_for(project).fingerprint(run)
        write(tmp_path, {"late.py": "K = 2"})
        assert run() == 1
        forget_sources()
        assert importlib.reload(importlib.import_module("late")).K == 2
        assert loaded_sources() == {}


def test_a_declared_encoding_is_honoured(tmp_path):
    (tmp_path / "main.py").write_bytes(b"# coding: latin-1\r\ndef run():\r\n  return '\xe9'\r\n")
    with sandbox(tmp_path, {}) as project:
        found = reader_for(project).fingerprint(importlib.import_module("main").run)
    assert found.sources == {"code:main.run": "def run():\n  return 'é'\n"}
