"""Weights & Biases. It logs each run to a folder, which is no step's input or output."""

import os
from collections.abc import Iterator

from ..interface import Adapter, Taker


def _server(*_: object, **__: object) -> Iterator[str]:
    yield os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")


def _given_by_server(*_: object, **options: object) -> Iterator[str]:
    """A run that is resumed, or that a sweep has started, gets its config from the server."""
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
    tracker_readers=(
        Taker("wandb.apis.public.api", "__init__", "Api", picks=_server),
        Taker("wandb.sdk.wandb_run", "use_artifact use_model restore", "Run", picks=_server),
        Taker("wandb.sdk.wandb_run", "restore", picks=_server),
        Taker("wandb.sdk.wandb_init", "init", picks=_given_by_server),
    ),
    log_folders=("wandb",),
    # A folder of that name may hold the user's settings too, such as a sweep's.
    log_patterns=(
        r"/wandb/((offline-)?run-\d|latest-run/|debug[^/]*\.log/|settings/|wandb-resume\.json/)",
    ),
    only_stamps=True,
    shows_its_files=True,
)
