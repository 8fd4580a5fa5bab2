"""This module makes Batch Shipyard's job files known to the commands and to stepwell.yaml."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from msgspec import Meta, Struct

from stepwell.config.settings import Settings
from stepwell.loading.formats import PipelineFormat

if TYPE_CHECKING:
    from stepwell.authoring.pipeline import Pipeline


class ShipyardVolume(Struct, forbid_unknown_fields=True):
    """A volume is a folder that tasks can mount."""

    container_path: Annotated[str, Meta(description="Where tasks find it.")]
    host_path: Annotated[
        str | None, Meta(description="A path on this machine. Default: an empty folder.")
    ] = None
    bind_options: Annotated[str | None, Meta(description="As for `docker -v`, such as ro.")] = None


class Shipyard(Struct, forbid_unknown_fields=True):
    """These settings stand in for Shipyard's credentials and its global config."""

    cache: Annotated[bool, Meta(description="Reuse tasks whose reads can't be watched.")] = False
    storage_accounts: Annotated[
        dict[str, str],
        Meta(
            description="By the names in `storage_account_settings`: an Azure storage account, "
            "or the folder or URL that holds the containers."
        ),
    ] = {}
    volumes: Annotated[
        dict[str, ShipyardVolume],
        Meta(description="By the names in `data_volumes` and `shared_data_volumes`."),
    ] = {}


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
