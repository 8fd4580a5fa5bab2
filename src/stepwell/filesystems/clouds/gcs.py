"""This module connects to Google Cloud Storage, where obstore finds the login and does all."""

import os
from collections.abc import Mapping
from typing import Any

from obstore.store import GCSStore

from stepwell.filesystems.clouds.cloud import BucketAddress, checked_endpoint, setting, switch


class Gcs:
    """This is the `Cloud` for a bucket on Google Cloud Storage."""

    login_hint = (
        "Set GOOGLE_APPLICATION_CREDENTIALS to a service account's key file, or run `gcloud auth"
        " application-default login`. For a public bucket, set GOOGLE_SKIP_SIGNATURE=true."
    )
    ca_file = ""
    lister = None
    deleter = None

    def __init__(self, address: BucketAddress) -> None:
        self._bucket = address.bucket
        emulator = setting("STORAGE_EMULATOR_HOST")
        if emulator and "://" not in emulator:
            emulator = f"http://{emulator}"
        self.endpoint = checked_endpoint(
            emulator or setting("GOOGLE_BASE_URL") or "https://storage.googleapis.com",
            "STORAGE_EMULATOR_HOST or GOOGLE_BASE_URL",
        )
        self._config: dict[str, Any] = {
            "base_url": self.endpoint,
            "skip_signature": bool(emulator) or switch("GOOGLE_SKIP_SIGNATURE"),
        }
        folder = setting("CLOUDSDK_CONFIG") or os.path.expanduser("~/.config/gcloud")
        default = os.path.join(folder, "application_default_credentials.json")
        if key_file := setting("GOOGLE_APPLICATION_CREDENTIALS"):
            self._config["application_credentials"] = key_file
        elif os.path.exists(default):
            self._config["application_credentials"] = default

    def log_in(self) -> None:
        return None

    def store(self, options: Mapping[str, Any]) -> GCSStore:
        return GCSStore(self._bucket, **self._config, **options)
