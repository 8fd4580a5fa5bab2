"""Single files at https:// and http:// URLs."""

import base64
from collections.abc import Iterator
from contextlib import contextmanager
from email.utils import mktime_tz, parsedate_tz
from http.client import HTTPResponse
from pathlib import Path
from urllib.parse import quote, unquote_to_bytes, urlsplit

from stepwell.filesystems import downloads, wire
from stepwell.filesystems.faults import ChangedError, Fault, Retries
from stepwell.model.errors import StorageError, UsageError
from stepwell.model.urls import without_credentials

_SLOWNESS = 4  # a web server may have to make the file first
_GONE = (404, 410)


class WebFile:
    def __init__(self, url: str) -> None:
        self._label = without_credentials(url)
        self._retries = Retries()
        self._headers: dict[str, str] = {}
        try:
            parts = urlsplit(url)
            login, _, host = parts.netloc.rpartition("@")
            if not parts.hostname or " " in host or parts.port == 0:
                raise ValueError(host)
            host = host.encode("idna").decode()
        except ValueError:
            raise UsageError(
                f"{self._label} has no valid host and port.", "Write it like https://host/path."
            ) from None
        if login:
            pair = unquote_to_bytes(login if ":" in login else f"{login}:")
            self._headers["Authorization"] = f"Basic {base64.b64encode(pair).decode()}"
        target = f"{parts.path}?{parts.query}" if parts.query else parts.path
        encoded = quote(target, safe="%/?:@!$&'()*+,;=[]", errors="surrogateescape")
        self._url = f"{parts.scheme}://{host}{encoded}"

    def stat(self) -> tuple[int, str] | None:
        """The size, or 0 if the server doesn't say, and the version."""
        with self._explained():
            response = self._retries.call(self._ask_for_headers, _SLOWNESS)
        if response is None:
            return None
        return _size(response) or 0, "" if _is_just_written(response) else _etag(response)

    def download(self, version: str, target: Path) -> str:
        def open_from(offset: int, timeout: float) -> downloads.Stream:
            # Without a version, nothing would show that two parts belong to the same file.
            resume = {"Range": f"bytes={offset}-"} if offset and version else {}
            try:
                response = wire.send(self._url, timeout, self._headers | resume)
            except Fault as fault:
                if fault.status in (*_GONE, 416):
                    raise ChangedError.of(self._label) from None
                raise
            if version and _etag(response) != version:
                response.close()
                raise ChangedError.of(self._label)
            start = offset if resume and response.status == 206 else 0
            return downloads.Stream(start, _size(response), _pieces(response))

        with self._explained():
            return downloads.save(open_from, target, self._label, self._retries, _SLOWNESS)

    def _ask_for_headers(self, timeout: float) -> HTTPResponse | None:
        try:
            try:
                response = wire.send(self._url, timeout, self._headers, method="HEAD")
            except Fault as fault:
                if fault.status == 0:
                    raise
                # Signed URLs and many applications answer only to GET.
                response = wire.send(self._url, timeout, self._headers)
        except Fault as fault:
            if fault.status in _GONE:
                return None
            raise
        response.close()
        return response

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Fault as fault:
            refused = fault.status in (401, 403)
            raise StorageError(
                f"Can't read {self._label}: {fault}.",
                "Check its password or signature." if refused else "Check the URL and the network.",
            ) from None


def _etag(response: HTTPResponse) -> str:
    """Only a strong ETag vouches for the bytes. A date misses two edits in one second."""
    etag = response.headers.get("ETag", "")
    return "" if etag.startswith("W/") else etag.strip('"')


def _is_just_written(response: HTTPResponse) -> bool:
    """Many servers make the ETag from size and time, so an edit in this second could share it."""
    now, written = (parsedate_tz(response.headers.get(name)) for name in ("Date", "Last-Modified"))
    return bool(now and written and mktime_tz(now) - mktime_tz(written) < 2)


def _size(response: HTTPResponse) -> int | None:
    name = "Content-Range" if response.status == 206 else "Content-Length"
    size = response.headers.get(name, "").rpartition("/")[2]
    return int(size) if size.isdecimal() else None


def _pieces(response: HTTPResponse) -> Iterator[bytes]:
    with response, wire.as_faults():
        while piece := response.read(downloads.PIECE_BYTES):
            yield piece
