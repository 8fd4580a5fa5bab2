"""Weights & Biases. It logs each run to a folder, which is no step's input or output."""

from ..interface import Adapter

ADAPTER = Adapter(
    is_quiet=True,
    caches=(
        ("XDG_CACHE_HOME", "wandb/"),
        ("HOME", ".config/wandb/"),
        ("HOME", ".local/share/wandb/"),
    ),
    log_folders=("wandb",),
    # A folder of that name may hold the user's settings too, such as a sweep's.
    log_patterns=(
        r"/wandb/((offline-)?run-\d|latest-run/|debug[^/]*\.log/|settings/|wandb-resume\.json/)",
    ),
    only_stamps=True,
    shows_its_files=True,
)
