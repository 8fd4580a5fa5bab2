"""Plain HTTP requests, for what obstore doesn't do: prefixes, logins and arbitrary URLs."""

import http.client
import ssl
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from urllib.error import HTTPError

from stepwell.filesystems.faults import Fault
from stepwell.model.errors import StorageError


def send(
    url: str,
    timeout: float,
    headers: Mapping[str, str] | None = None,
    *,
    method: str = "GET",
    body: bytes | None = None,
    ca_file: str = "",
    use_proxy: bool = True,
) -> http.client.HTTPResponse:
    """A successful response, to be closed by the caller. Anything else is a `Fault`."""
    request = urllib.request.Request(url, body, {"User-Agent": "stepwell"}, method=method)
    for name, value in (headers or {}).items():
        if name in ("Range", "Accept"):
            request.add_header(name, value)
        else:
            request.add_unredirected_header(name, value)  # credentials are for this host alone
    opener = urllib.request.OpenerDirector()
    for handler in (
        urllib.request.ProxyHandler(None if use_proxy else {}),
        urllib.request.HTTPHandler(),
        _HttpsHandler(ca_file),
        urllib.request.HTTPRedirectHandler(),
        urllib.request.HTTPDefaultErrorHandler(),
        urllib.request.HTTPErrorProcessor(),
        urllib.request.UnknownHandler(),
    ):
        opener.add_handler(handler)
    with as_faults():
        response: http.client.HTTPResponse = opener.open(request, timeout=timeout)
    return response


def read(response: http.client.HTTPResponse) -> bytes:
    with response, as_faults():
        return response.read()


@contextmanager
def as_faults() -> Iterator[None]:
    """Translate the standard library's errors, without the URL, which may hold a secret."""
    try:
        try:
            yield
        except HTTPError as error:
            with error:
                body = error.read(4096).decode(errors="replace")
            headers = {name.lower(): value for name, value in error.headers.items()}
            raise Fault(f"HTTP {error.code}", error.code, body, headers) from None
    except (OSError, http.client.HTTPException) as error:
        cause = getattr(error, "reason", error)
        if isinstance(cause, ssl.SSLCertVerificationError):
            raise StorageError(
                f"The server's certificate isn't trusted: {cause.verify_message}",
                "Set SSL_CERT_FILE to a file that holds its authority's certificate.",
            ) from None
        if isinstance(cause, http.client.HTTPException):
            raise Fault("the answer was cut short or malformed") from None
        raise Fault(getattr(cause, "strerror", None) or str(cause)) from None


class _HttpsHandler(urllib.request.AbstractHTTPHandler):
    """Loads the trusted certificates once, and only if a request needs them."""

    https_request = urllib.request.AbstractHTTPHandler.do_request_

    def __init__(self, ca_file: str) -> None:
        super().__init__()
        self._ca_file = ca_file

    def https_open(self, request: urllib.request.Request) -> http.client.HTTPResponse:
        return self.do_open(http.client.HTTPSConnection, request, context=_tls(self._ca_file))


@cache
def _tls(ca_file: str) -> ssl.SSLContext:
    context = ssl.create_default_context()
    if ca_file:
        context.load_verify_locations(ca_file)
    return context
