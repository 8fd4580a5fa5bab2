"""This module makes Batch Shipyard's job files known to the commands."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stepwell.config.settings import Settings
from stepwell.integrations.shipyard.section import Shipyard
from stepwell.loading.formats import PipelineFormat

if TYPE_CHECKING:
    from stepwell.authoring.pipeline import Pipeline


class ShipyardFormat(PipelineFormat):
    """This format runs a job file of Batch Shipyard. Each task or factory becomes a step."""

    suffixes = (".yaml", ".yml", ".json")
    signature = r"\bjob_specifications\b"
    # Every job has an id, whether or not it is meant to route anything.
    has_free_tags = True

    def enter(self, path: Path) -> None:
        """Let custom factories be found beside the job file, and in the project."""
        sys.path[:0] = dict.fromkeys([str(path.parent), os.getcwd()])

    def load(
        self, path: Path, pipeline: str, settings: Settings, params: Mapping[str, str]
    ) -> "Pipeline[..., Any]":
        from stepwell.integrations.shipyard.drafts import FileSettings
        from stepwell.integrations.shipyard.graph import pipeline_of

        section = settings.sections.get("shipyard") or Shipyard()
        return pipeline_of(path, pipeline, FileSettings(settings, section))
