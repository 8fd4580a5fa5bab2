"""This is what Lightning's three packages have in common."""

import re
from collections.abc import Iterator
from typing import Any

from ..interface import Adapter, Taker


def _folder(saver: Any, *_: object, **__: object) -> Iterator[str]:
    """Yield the folder from which a training would resume, unless each training gets a new one."""
    if saver.dirpath and not re.search(r"/version_\d+/", str(saver.dirpath)):
        yield str(saver.dirpath)


def adapter(trainer: str, fabric: str) -> Adapter:
    """Describe the packages of the trainer and of Fabric, which go by two names each."""
    saver = "file_exists _ModelCheckpoint__warn_if_dir_not_empty"
    finder = "_find_last_checkpoints"
    return Adapter(
        only_stamps=True,
        subclass_finder="LightningCLI",
        input_takers=(
            Taker(f"{trainer}.callbacks.model_checkpoint", finder, "ModelCheckpoint", _folder),
        ),
        muted=(
            # It starts MPI only to count the ranks, and MPI tries each display to find the GPUs.
            Taker(f"{fabric}.plugins.environments.mpi", "detect", "MPIEnvironment"),
            Taker(f"{trainer}.loggers.mlflow", "experiment finalize", "MLFlowLogger"),
            Taker(f"{trainer}.loggers.tensorboard", "_get_next_version", "TensorBoardLogger"),
            Taker(f"{fabric}.loggers.tensorboard", "_get_next_version", "TensorBoardLogger"),
            Taker(f"{fabric}.loggers.csv_logs", "_get_next_version", "CSVLogger"),
            Taker(f"{fabric}.loggers.csv_logs", "_check_log_dir_exists", "_ExperimentWriter"),
            Taker(f"{trainer}.callbacks.model_checkpoint", saver, "ModelCheckpoint"),
        ),
    )
