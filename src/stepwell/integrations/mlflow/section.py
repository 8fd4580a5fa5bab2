"""This is the `mlflow` key of stepwell.yaml, which the entry point `stepwell.sections` names."""

import re
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from msgspec import Meta, Struct

from stepwell.model.errors import UsageError
from stepwell.model.plugins import require_extra

if TYPE_CHECKING:
    from stepwell.model.records import RunRecord
    from stepwell.reports.progress import Progress
    from stepwell.runner.mirrors import Mirror
    from stepwell.store.store import Store

_DATABASE = r"(sqlite|postgresql|mysql|mssql)[:+]"
# MLflow would take these for the name of a folder, or quote a password in them.
_NO_URL = r"(?i)([^/@]*@)?[\w.-]+:\d+(/|$)|(?!file:)[^/:]*:(?!//).*@|https?:(?!//[^/?#])"


class Mlflow(Struct, forbid_unknown_fields=True, frozen=True):
    """Mirror each run to MLflow."""

    tracking_uri: Annotated[
        str,
        Meta(description="A server's URL, or another URI that MLflow takes. Empty means none."),
    ]

    def __post_init__(self) -> None:
        if re.match(_NO_URL, self.tracking_uri.strip()):
            raise ValueError("its tracking_uri must start with http:// or https://, and a host")

    def __bool__(self) -> bool:
        return bool(self.tracking_uri.strip())

    def check(self) -> None:
        require_extra("mlflow", "the config's `mlflow` key", "mlflow")
        if re.match(_DATABASE, self.tracking_uri) and not find_spec("alembic"):
            raise UsageError(
                "mirroring to a database needs all of MLflow, not only mlflow-skinny",
                "Install it: pip install mlflow",
            )

    def mirror(
        self, root: Path, store: "Store", run: "RunRecord", progress: "Progress"
    ) -> "Mirror":
        from stepwell.integrations.mlflow.mirror import MlflowMirror

        return MlflowMirror(self.tracking_uri.strip(), root, store, run, progress)
