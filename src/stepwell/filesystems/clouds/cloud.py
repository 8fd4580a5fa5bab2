"""What a bucket's client needs from its cloud."""

import os
import re
import threading
import time
from collections.abc import Callable, Mapping
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol
from xml.etree import ElementTree

from stepwell.filesystems.faults import Fault
from stepwell.model.errors import StorageError

if TYPE_CHECKING:
    from obstore.store import ObjectStore

Credential = Mapping[str, Any]
"""In the shape of obstore's credential providers, so always with `expires_at`."""


class Entry(NamedTuple):
    key: str
    size: int
    version: str


class Page(NamedTuple):
    files: list[Entry]
    folders: list[str]  # whole keys, ending in a slash
    marker: str = ""  # leads to the next page


class Lister(Protocol):
    def __call__(self, prefix: str, deep: bool, marker: str, timeout: float, /) -> Page:
        """A page of the keys that start with any text."""


class Cloud(Protocol):
    """One bucket on one cloud. Making one reads settings, and contacts nothing."""

    endpoint: str  # tells servers and accounts apart
    ca_file: str  # more certificates to trust, if any
    login_hint: str

    def log_in(self) -> Credential | None:
        """The current credential, or None if finding one is left to obstore."""

    def store(self, options: Mapping[str, Any]) -> "ObjectStore":
        """A client of obstore's, with these client and retry options."""

    @property
    def lister(self) -> Lister | None:
        """None if only obstore can sign requests. It lists nothing but whole folders."""

    @property
    def deleter(self) -> Callable[[str, float], None] | None:
        """Takes a key and a timeout. None if obstore's way of deleting serves."""


class Login:
    """A credential that is fetched on first use, and again shortly before it expires."""

    def __init__(self, fetch: Callable[[], Credential]) -> None:
        self._fetch = fetch
        self._lock = threading.Lock()
        self._outcome: Credential | StorageError = {}
        self._fetched_at = float("-inf")

    def __call__(self) -> Credential:
        with self._lock:
            # The pause lets threads that waited here share a failure, or a short-lived token.
            if time.monotonic() - self._fetched_at > 1 and not self._is_fresh():
                try:
                    self._outcome = self._fetch()
                except StorageError as error:
                    self._outcome = error
                self._fetched_at = time.monotonic()
            if isinstance(self._outcome, StorageError):
                raise self._outcome
            return self._outcome

    def _is_fresh(self) -> bool:
        if isinstance(self._outcome, StorageError) or not self._outcome:
            return False
        expires_at: datetime | None = self._outcome["expires_at"]
        return expires_at is None or expires_at - datetime.now(UTC) > timedelta(minutes=2)


def setting(*names: str) -> str:
    """The first of these variables that is set. A line ending from a .env file is dropped."""
    return next(filter(None, (os.environ.get(name, "").strip() for name in names)), "")


def switch(*names: str) -> bool:
    return setting(*names).lower() in ("1", "true", "yes", "on")


def checked_endpoint(url: str, source: str) -> str:
    parts = re.fullmatch(r"https?://([\w.-]+|\[[\da-f:]+\])(:(\d+))?(/[\w./~-]*)?", url, re.ASCII)
    if parts is None or int(parts[3] or 0) > 65535:
        raise StorageError(
            f"The endpoint in {source} isn't a plain URL.",
            "Write it like https://host or http://host:9000, without keys or a query.",
        )
    return url.rstrip("/")


def checked_secret(text: str, name: str) -> str:
    """Refuse what can't go in a header, before a library quotes it in an error."""
    if not (text.isascii() and text.isprintable()):
        raise StorageError(
            f"The {name} holds a line break or a character outside ASCII.", "Copy it again."
        )
    return text


def version_of(etag: str | None) -> str:
    """An ETag as a version. Azure quotes it in headers, but not in listings."""
    return "" if not etag or etag.startswith("W/") else etag.strip('"')


def parse_listing(body: bytes, root_tag: str) -> ElementTree.Element:
    # Another server's page must not pass for an empty listing.
    try:
        root = ElementTree.fromstring(body)
    except ElementTree.ParseError:
        raise Fault("its answer isn't a listing") from None
    if root.tag.rpartition("}")[2] != root_tag:
        raise Fault("its answer isn't a listing")
    return root
