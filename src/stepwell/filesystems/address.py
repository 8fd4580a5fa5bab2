"""The parts of a bucket URL."""

import re
from typing import NamedTuple
from urllib.parse import unquote

from stepwell.model.errors import StorageError, UsageError
from stepwell.model.urls import CLOUD_OF_SCHEME, scheme_of, without_credentials


class Address(NamedTuple):
    """A bucket, as a URL names it."""

    root: str  # the URL up to the key, as it was written
    cloud: str
    bucket: str
    host: str = ""  # Azure's `container@account.dfs.core.windows.net`
    keys: tuple[str, str] | None = None  # S3's `key-id:secret@bucket`

    def url(self, key: str = "") -> str:
        """For people: without credentials."""
        root = without_credentials(self.root)
        return f"{root}/{key}" if key else root


def parse(url: str) -> tuple[Address, str]:
    """The bucket, and the key exactly as it is written."""
    scheme = scheme_of(url)
    if scheme not in CLOUD_OF_SCHEME:
        raise UsageError(
            f"{without_credentials(url)} isn't the URL of a bucket.",
            "Use s3://, az://, abfss://, gs:// or a path. https:// serves for single files only.",
        )
    cloud = CLOUD_OF_SCHEME[scheme]
    before = r"(?:(?P<id>[^/:@]+):(?P<secret>[^@]*)@)?" if cloud == "s3" else ""
    after = r"(?:@(?P<host>[\w.-]+))?" if cloud == "az" else ""
    root = re.match(rf"\w+://{before}(?P<bucket>[\w$][\w.-]*){after}(?=/|\Z)", url, re.ASCII)
    key = url[root.end() + 1 :] if root else ""
    if root is None or without_credentials(f"{scheme}://b/{key}") != f"{scheme}://b/{key}":
        raise UsageError(
            f"{without_credentials(url)} isn't of the form {scheme}://bucket/key.",
            "A bucket's name has no wildcards, and signatures and endpoints go in the environment.",
        )
    parts = root.groupdict()
    keys = (unquote(parts["id"]), unquote(parts["secret"])) if parts.get("id") else None
    return Address(root[0], cloud, parts["bucket"], parts.get("host") or "", keys), key


def check_key(address: Address, key: str) -> None:
    """Refuse a key that would be fetched as another one, or saved outside its folder."""
    if {"", ".", ".."} & set(key.split("/")) or re.search(r"[\0-\x1f\x7f\ud800-\udfff]", key):
        raise StorageError(
            f"The key {key!r} in {address.url()} can't be a file's path.",
            "It has an empty, '.' or '..' part, or a control character or bytes that aren't UTF-8."
            " Rename it, or leave it out with exclude=.",
        )
