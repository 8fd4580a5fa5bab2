"""How the commands come to a job file."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stepwell.authoring.pipeline import Pipeline
from stepwell.config.settings import Settings
from stepwell.loading.formats import Format


class ShipyardFormat(Format):
    # Every job has an id, whether or not it is meant to route anything.
    has_free_tags = True

    def claims(self, path: Path) -> bool:
        return path.suffix.lower() in (".yaml", ".yml", ".json") and path.is_file()

    def enter(self, path: Path) -> None:
        """Custom factories are found beside the job file, and in the project."""
        sys.path[:0] = dict.fromkeys([str(path.parent), os.getcwd()])

    def load(
        self, path: Path, pipeline: str, settings: Settings, params: Mapping[str, str]
    ) -> Pipeline[..., Any]:
        from stepwell.integrations.shipyard.graph import pipeline_of

        return pipeline_of(path, pipeline, settings)
