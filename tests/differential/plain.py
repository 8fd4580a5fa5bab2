"""Runs a pipeline as plain Python, with a stand-in for Stepwell whose decorators do nothing.

usage: python plain.py pipeline.py OPTIONS COPYING [script]

It shares no code with Stepwell. OPTIONS is a Python literal of the arguments of `sw.run`.
COPYING lists the numbers of the parts whose steps work on copies.
"""

import ast
import glob
import json
import os
import pickle
import shlex
import string
import subprocess
import sys
import tempfile
import threading
import types
from pathlib import Path

# Any status fails a command, except 141, which is that of a program that SIGPIPE ended.
STRICT = """set -E -o pipefail
trap 'for s in "${PIPESTATUS[@]}"; do case $s in 0|141) ;; *) exit 1;; esac; done' ERR
"""
contexts, exit_calls, copying = [], [], []


class Data:
    """A `File` or a `Dir`, which is a path and no more."""

    def __init__(self, where):
        self.path = Path(where).absolute()

    def __fspath__(self):
        return str(self.path)

    __str__ = __fspath__

    def __truediv__(self, name):
        return self.path / name

    def __reduce__(self):
        return Data, (self.path,)

    def __getattr__(self, name):
        return getattr(self.path, name)


class Context:
    """What `sw.context()` gives."""

    folder = None

    @property
    def output_dir(self):
        self.folder = self.folder or Path(tempfile.mkdtemp())
        return self.folder


class Mapped(list):
    """The results of a map."""

    def __init__(self):
        self.items, self.failed = [], []

    def pairs(self):
        return list(zip(self.items, self, strict=True))


class Skip(Exception):
    """Leaves an item out of a map."""


def on_copies(function, *args, **kwargs):
    """A fork has its own copy of every argument and global."""
    with tempfile.TemporaryFile() as file:
        if not (pid := os.fork()):
            try:
                pickle.dump(function(*args, **kwargs), file)
                file.flush()
            finally:
                os._exit(0)
        os.waitpid(pid, 0)
        file.seek(0)
        return pickle.load(file)


class Step:
    """A function that has `options` and `map` too."""

    def __init__(self, function, allow_failures=False, **_):
        self.function, self.allow_failures = function, allow_failures

    def __call__(self, *args, **kwargs):
        contexts.append(Context())
        try:
            return self._call(*args, **kwargs)
        finally:
            contexts.pop()

    def _call(self, *args, **kwargs):
        if self.function.__name__.rpartition("_")[2] in copying:
            return on_copies(self.function, *args, **kwargs)
        result = self.function(*args, **kwargs)
        # A step ends as a script does, so the next step finds this thread's file complete.
        for thread in threading.enumerate():
            if thread.name == "saver":
                thread.join()
        if isinstance(result, types.CoroutineType):
            import asyncio

            return asyncio.run(result)
        return result

    def options(self, **options):
        return Step(self.function, **options)

    def map(self, items, **fixed):
        mapped = Mapped()
        for item in items:
            try:
                mapped.append(self(item, **fixed))
                mapped.items.append(item)
            except Skip:
                pass
            except Exception:
                if not self.allow_failures:
                    raise
                mapped.failed.append(item)
        return mapped


def step(function=None, **options):
    return Step(function, **options) if function else lambda later: Step(later, **options)


def pipeline(function=None, **_):
    return function or (lambda later: later)


def command(template, **options):
    fields = (field for _, field, _, _ in string.Formatter().parse(template))
    names = [name for name in dict.fromkeys(fields) if name and name != "out"]

    def call(*args, **kwargs):
        values = dict(zip(names, args, strict=False), **kwargs, out=contexts[-1].output_dir)
        text = template.format(**{name: shlex.quote(str(each)) for name, each in values.items()})
        subprocess.run(["bash", "-c", f"{STRICT}{text}\ntrue"], stdout=2, check=True)
        return Data(values["out"])

    return Step(call, **options)


def files(where, include=None):
    found = glob.glob(os.path.join(where, include) if include else str(where), recursive=True)
    return [Data(path) for path in sorted(found) if os.path.isfile(path)]


def on_exit(function, *args):
    exit_calls.append((function, args))


def run(function, params=None, **_):
    before = len(exit_calls)
    report = {"status": "succeeded", "result": function(**params or {}), "steps": []}
    for last, args in exit_calls[before:]:
        last(*args)
    return types.SimpleNamespace(**report, to_json=lambda: report)


def main(file, options, numbers, as_script=None):
    copying.extend(numbers.split(","))
    stand_in = sys.modules["stepwell"] = types.ModuleType("stepwell")
    functions = step, pipeline, command, files, on_exit, run
    vars(stand_in).update({each.__name__: each for each in functions})
    vars(stand_in).update(File=Data, Dir=Data, Skip=Skip, context=lambda: contexts[-1])
    sys.argv, sys.path[0] = [file, options], os.getcwd()
    name = "__main__" if as_script else Path(file).stem
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = os.path.abspath(file)
    exec(compile(Path(file).read_bytes(), module.__file__, "exec"), vars(module))
    if not as_script:
        print(json.dumps(run(module.main, **ast.literal_eval(options)).to_json()))


if __name__ == "__main__":
    # A script takes the name `__main__`, and pickle has to find these classes.
    sys.modules["plain"], Data.__module__, Mapped.__module__ = (
        sys.modules[__name__],
        "plain",
        "plain",
    )
    main(*sys.argv[1:])
