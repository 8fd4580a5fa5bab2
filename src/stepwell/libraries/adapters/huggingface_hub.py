"""The Hugging Face Hub's client, through which Transformers and Datasets fill their cache."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ..interface import Adapter, LazyModule, Taker

hub, constants = LazyModule("huggingface_hub"), LazyModule("huggingface_hub.constants")

# A variable may name a folder that holds data too, so only what the library puts there is listed.
_IN_HOME = ("hub/", "datasets/", "modules/", "xet/", "assets/", "token/", "stored_tokens/")
_IN_HUB = ("models--", "datasets--", "spaces--", ".locks/", "version.txt/")

_HUBS = {"XDG_CACHE_HOME": "huggingface/hub/", "HF_HOME": "hub/", "HF_HUB_CACHE": ""}

_OWN = ("huggingface_hub", "stepwell.", "_stepwell.")
_ABOUT_A_REPOSITORY = "file_exists list_repo_files list_repo_tree model_info repo_info"


def _named(repo_id: object = None, *_: object, **options: Any) -> list[str]:
    """Name the repository and the revision that a call fetches into the usual cache."""
    is_usual = options.get("cache_dir") in (None, constants.HF_HUB_CACHE)
    if not is_usual or options.get("local_dir") or options.get("endpoint"):
        return []
    return [f"{options.get('repo_type') or 'model'}s/{repo_id}@{options.get('revision') or 'main'}"]


def _named_to_client(_client: object, *args: object, **options: Any) -> list[str]:
    """Only a library's questions are muted, since a repository's likes are no part of a commit."""
    frame = sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(_OWN):
        frame = frame.f_back
    return _named(*args, **options) if "-packages/" in frame.f_code.co_filename else []


def _commit_of(name: str, may_ask: bool) -> str:
    """Resolve a name as the library would: by the hub if that answers, and else by the cache."""
    kind, _, rest = name.partition("s/")
    repository, _, revision = rest.partition("@")
    if re.fullmatch(r"[0-9a-f]{40}", revision):
        return revision
    with suppress(Exception):  # It is offline, or the hub can't be reached.
        if may_ask:
            return str(hub.repo_info(repository, revision=revision, repo_type=kind, timeout=10).sha)
    folder = f"{kind}s--{repository.replace('/', '--')}"
    with (
        suppress(OSError, ImportError),
        open(os.path.join(constants.HF_HUB_CACHE, folder, "refs", revision)) as file,
    ):
        return file.read().strip()
    return ""


def _server(*_: object, **__: object) -> Iterator[str]:
    yield constants.ENDPOINT


_FETCHERS = (
    Taker("huggingface_hub.file_download", "hf_hub_download", picks=_named),
    Taker("huggingface_hub._snapshot_download", "snapshot_download", picks=_named),
    Taker("huggingface_hub.hf_api", _ABOUT_A_REPOSITORY, "HfApi", _named_to_client),
)

ADAPTER = Adapter(
    caches=(
        ("XDG_CACHE_HOME", "huggingface/"),
        *(("HF_HOME", each) for each in _IN_HOME),
        *(("HF_HUB_CACHE", each) for each in _IN_HUB),
    ),
    secret_patterns=(r"\.?huggingface/(stored_)?tokens?",),
    only_stamps=True,
    revision_takers=_FETCHERS,
    commit_of=_commit_of,
    muted=_FETCHERS,
    # Any other request may go over a connection that a download has left open.
    tracker_readers=(Taker("huggingface_hub.utils._http", "get_session", picks=_server),),
    model_caches=tuple(
        (variable, folder + kind)
        for variable, folder in _HUBS.items()
        for kind in ("models--", "datasets--")
    ),
)
