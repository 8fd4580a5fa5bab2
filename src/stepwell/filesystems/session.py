"""A line to one bucket: obstore's clients, retries, and faults put into words."""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from obstore.exceptions import BaseError

from stepwell.filesystems.address import Address
from stepwell.filesystems.clouds.cloud import Cloud
from stepwell.filesystems.faults import Fault, NoBucketError, Retries
from stepwell.model.errors import StorageError
from stepwell.model.urls import without_credentials

if TYPE_CHECKING:
    from obstore.store import ObjectStore

T = TypeVar("T")

_NO_BUCKET = ("NoSuchBucket", "ContainerNotFound")
_STATUS_OF_ERROR = {
    "FileNotFoundError": 404,
    "NotFoundError": 404,
    "AlreadyExistsError": 409,
    "PreconditionError": 412,
    "PermissionDeniedError": 403,
    "UnauthenticatedError": 401,
}
_METADATA_REQUEST = re.compile(r"/latest/(api/token|meta-data/)|/computeMetadata/v1/")
_NO_IDENTITY = "no credentials"


class Session:
    """Safe to share between threads."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.cloud = _cloud(address)
        self.retries = Retries()
        self._stores: dict[tuple[float, int], ObjectStore] = {}
        self._lock = threading.Lock()

    def call(
        self, request: Callable[["ObjectStore"], T], slowness: int = 1, parts: bool = False
    ) -> T:
        """Make a request through obstore, repeating it while its fault may pass."""

        def attempt(timeout: float) -> T:
            store = self.store(timeout, parts)
            with as_faults():
                return request(store)

        return self.retries.call(attempt, slowness)

    def store(self, timeout: float, parts: bool = False) -> "ObjectStore":
        """obstore fixes timeouts for each client. It retries only the `parts` of an upload."""
        self.cloud.log_in()  # here its errors keep their words; inside obstore they wouldn't
        settings = (timeout, 6 if parts else 0)
        with self._lock:
            if settings not in self._stores:
                self._stores[settings] = self._new_store(*settings)
            return self._stores[settings]

    @contextmanager
    def explained(self, verb: str, key: str) -> Iterator[None]:
        """Turn a fault into one line and a remedy."""
        try:
            yield
        except Fault as fault:
            cause, hint = self._explain(fault)
            kind = NoBucketError if fault.code in _NO_BUCKET else StorageError
            raise kind(f"Can't {verb} {self.address.url(key)}: {cause}.", hint) from None

    def _explain(self, fault: Fault) -> tuple[str, str]:
        server = self.cloud.endpoint
        if str(fault) == _NO_IDENTITY:
            return "found no credentials", self.cloud.login_hint
        if fault.code in _NO_BUCKET:
            return (
                f"there is no bucket {self.address.bucket!r} at {server}",
                "Check its name, the account and the endpoint. Stepwell doesn't create buckets.",
            )
        if region := re.search(r"<Region>([\w-]+)</Region>", fault.body):
            return f"the bucket's region is another ({fault})", f"Set AWS_REGION={region[1]}."
        if fault.code == "RequestTimeTooSkewed":
            return "this machine's clock is too far from the server's", "Set the clock."
        if fault.status in (401, 403) or re.search("Token|Auth|invalid_", fault.code):
            return f"{server} refused the credentials ({fault})", self.cloud.login_hint
        if fault.status == 0:
            return f"can't reach {server} ({fault})", "Check the endpoint and the network."
        if fault.may_pass:
            return f"{server} keeps failing ({fault})", "Try again later. Finished work is kept."
        return f"{server} refused the request ({fault})", "Check the URL and the endpoint."

    def _new_store(self, timeout: float, retries: int) -> "ObjectStore":
        client: dict[str, Any] = {
            "allow_http": True,  # only ever at an endpoint that the user gave as http://
            "connect_timeout": timedelta(seconds=timeout / 2),
            "read_timeout": timedelta(seconds=timeout),
            "timeout": timedelta(days=7),  # a large download takes as long as it takes
        }
        retry = {"max_retries": retries, "backoff": {"max_backoff": timedelta(seconds=1)}}
        try:
            if self.cloud.ca_file:
                client["root_certificate"] = Path(self.cloud.ca_file).read_bytes()
            return self.cloud.store({"client_options": client, "retry_config": retry})
        except (BaseError, OSError, ValueError) as error:
            reason = str(error).partition("\n")[0]
            raise StorageError(
                f"The settings for {self.address.url()} don't work: {reason}", self.cloud.login_hint
            ) from None


def is_absent(fault: Fault) -> bool:
    """Whether it says that the key is missing, and doesn't say that the bucket is."""
    return fault.status == 404 and fault.code not in _NO_BUCKET


@contextmanager
def as_faults() -> Iterator[None]:
    """Translate obstore's errors, which give status and cause only inside a long text."""
    try:
        yield
    except (BaseError, FileNotFoundError) as error:
        text, _, details = str(error).partition("Debug source:")
        asked = re.search(r"Error performing \w+ \w+://[^/\s]+(\S*)", text)
        if asked and _METADATA_REQUEST.match(asked[1]):
            raise Fault(_NO_IDENTITY) from None
        answered = re.search(r"non-2xx status code: (\d+)", text)
        status = int(answered[1]) if answered else _STATUS_OF_ERROR.get(type(error).__name__, 0)
        if "redirect without LOCATION" in text:
            status = 301
        elif "InvalidRangeRequest" in details:  # from a server that ignores such a range
            status = 416
        raise Fault(f"HTTP {status}" if status else _cause(text, details), status, text) from None


def _cause(text: str, details: str) -> str:
    if "HTTP error" not in text:
        return without_credentials(text.partition("\n")[0])
    if "InvalidCertificate" in details:
        return "its certificate isn't trusted; see SSL_CERT_FILE"
    if "TimedOut" in details:
        return "timed out"
    message = re.search(r'(?:message|error): "([\w :,-]+)"', details)
    return message[1] if message else "the answer was cut short or malformed"


def _cloud(address: Address) -> Cloud:
    if address.cloud == "s3":
        from stepwell.filesystems.clouds.s3 import S3

        return S3(address)
    if address.cloud == "az":
        from stepwell.filesystems.clouds.azure import Azure

        return Azure(address)
    from stepwell.filesystems.clouds.gcs import Gcs

    return Gcs(address)
