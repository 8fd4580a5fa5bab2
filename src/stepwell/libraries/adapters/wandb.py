"""Weights & Biases. It logs each run to a folder, and through a program of its own."""

import os
from collections.abc import Iterator

from ..interface import Adapter, Taker, paths_given


def _server(*_: object, **__: object) -> Iterator[str]:
    yield os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")


def _of_names(_run: object) -> Iterator[str]:
    names = ("ENTITY", "JOB_TYPE", "NAME", "PROJECT", "RUN_GROUP", "RUN_ID")
    return (f"$WANDB_{each}" for each in names)


def _sources_of_config(*_: object, **options: object) -> Iterator[str]:
    """Yield where a run's config comes from: files, or the server for a sweep or a resumed run."""
    yield from ("config-defaults.yaml", "$WANDB_CONFIG_PATHS")
    yield from filter(None, os.environ.get("WANDB_CONFIG_PATHS", "").split(","))
    if isinstance(config := options.get("config"), str):
        yield config
    names = ("resume", "resume_from", "fork_from", "sweep_id")
    if any(options.get(name) or os.environ.get(f"WANDB_{name.upper()}") for name in names):
        yield from _server()


ADAPTER = Adapter(
    is_quiet=True,
    caches=(
        ("XDG_CACHE_HOME", "wandb/"),
        ("HOME", ".config/wandb/"),
        ("HOME", ".local/share/wandb/"),
    ),
    muted=(
        Taker("wandb.sdk.wandb_init", "init"),
        Taker("wandb.sdk.wandb_login", "login"),
        Taker("wandb.sdk.wandb_setup", "setup"),
        Taker("wandb.sdk.wandb_run", "finish log log_code save", "Run"),
    ),
    upload_takers=(Taker("wandb.sdk.wandb_run", "save", "Run", paths_given(1, "glob_str")),),
    tracker_readers=(
        Taker("wandb.sdk.wandb_run", "entity group id job_type name project", "Run", _of_names),
        Taker("wandb.apis.public.api", "__init__", "Api", picks=_server),
        Taker("wandb.sdk.wandb_run", "use_artifact use_model restore", "Run", picks=_server),
        Taker("wandb.sdk.wandb_run", "restore", picks=_server),
        Taker("wandb.sdk.wandb_init", "init", picks=_sources_of_config),
    ),
    log_folders=("wandb",),
    only_stamps=True,
    shows_its_files=True,
)
