"""A task's first stage: fetch the project and set the variables, then start afresh.

A bucket's client has threads, which must not be there when the project is imported and forked.
"""

import os
import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NoReturn

from stepwell.integrations.exports.runtime.order import (
    ExportedTaskSpec,
    RuntimeArgs,
    read_given,
    read_order,
)
from stepwell.model import serial
from stepwell.model.errors import UsageError
from stepwell.model.version import __version__
from stepwell.store.upkeep.job_folders import new_job_folder

_ARRIVED = "--arrived"
_WORDS_FILE = "words.json"
_RUN_ID = r"[A-Za-z0-9][\w.-]{0,149}"


@contextmanager
def arrived(words: Sequence[str]) -> Iterator[tuple[ExportedTaskSpec, RuntimeArgs, Path]]:
    """Gives the project's root too. Only the second stage gets into the block."""
    if not words or words[0] != _ARRIVED:
        _first_stage(list(words))
    folder = Path(words[1])
    try:
        order, given = _read(serial.loads((folder / _WORDS_FILE).read_bytes(), list[str]))
        yield order, given, _copy_in(folder, order) if order.code else _root_in_image(order)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _first_stage(words: list[str]) -> NoReturn:
    order = read_order(words)
    if order.end_mark:
        words += os.fsdecode(sys.stdin.buffer.read()).split(f"\n{order.end_mark}")[:-1]
        words = [word.removeprefix("\n") for word in words]
    os.environ.update(_mounted_secrets(order.secrets) | order.env)
    order, _ = _read(words)
    folder = new_job_folder()
    try:
        if order.code:
            from stepwell.integrations.exports.runtime.code import fetch_code
            from stepwell.store.store import Store

            with closing(Store(order.store, Path("/"), create=False)) as store:
                fetch_code(store, order.code, _copy_in(folder, order))
        (folder / _WORDS_FILE).write_bytes(serial.dumps(words))
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    again = ["-P", "-m", "stepwell.task", __version__, _ARRIVED, str(folder)]
    os.execv(sys.executable, [sys.executable, *again])


def _read(words: list[str]) -> tuple[ExportedTaskSpec, RuntimeArgs]:
    order, given = read_order(words), read_given(words)
    if not re.fullmatch(_RUN_ID, given.run, re.ASCII):
        raise UsageError(
            f"{order.platform} gave the task {given.run!r} in place of the id of its run",
            "Kubeflow Pipelines gives it from version 2.5, and Azure ML as AZUREML_ROOT_RUN_ID.",
        )
    if order.store_may_move:
        order.store = os.environ.get("STEPWELL_STORE") or order.store
    return order, given


def _mounted_secrets(folders: list[str]) -> dict[str, str]:
    files = (file for folder in folders for file in Path(folder).glob("[!.]*"))
    return {file.name: os.fsdecode(file.read_bytes()) for file in files}


def _copy_in(folder: Path, order: ExportedTaskSpec) -> Path:
    return folder / "project" / (order.root or "root")


def _root_in_image(order: ExportedTaskSpec) -> Path:
    named = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    places = list(dict.fromkeys([os.getcwd(), *named, order.root]))
    # A format's file may be the root itself, which any folder would seem to have.
    marker = "pyproject.toml" if order.file == os.curdir else order.file
    for place in places:
        if os.path.exists(os.path.join(place, marker)):
            return Path(os.path.realpath(place))
    raise UsageError(
        f"the image has no {marker} in any of {', '.join(places)}",
        "Make the project's folder the image's WORKDIR, or name it in PYTHONPATH.",
    )
