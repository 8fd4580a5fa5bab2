"""Amazon S3, and servers that speak its protocol."""

import hashlib
import hmac
import os
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import cached_property, partial
from typing import Any
from urllib.parse import quote, unquote_plus, urlencode, urlsplit

from obstore.store import S3Store

from stepwell.filesystems import wire
from stepwell.filesystems.address import Address
from stepwell.filesystems.clouds import aws_profile
from stepwell.filesystems.clouds.cloud import (
    Credential,
    Entry,
    Lister,
    Login,
    Page,
    checked_endpoint,
    parse_listing,
    setting,
    switch,
    version_of,
)
from stepwell.filesystems.faults import Fault
from stepwell.model.errors import StorageError

_MACHINE_ROLE_VARIABLES = (
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
)


class S3:
    login_hint = (
        "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, for a user who may use"
        " this bucket. For a public one, set AWS_SKIP_SIGNATURE=true."
    )
    deleter = None

    def __init__(self, address: Address) -> None:
        profile = aws_profile.Profile()
        self._bucket = address.bucket
        self._is_anonymous = switch("AWS_SKIP_SIGNATURE", "AWS_NO_SIGN_REQUEST")
        self._login = (
            Login(partial(aws_profile.credential, *address.keys))
            if address.keys
            else profile.login()
        )
        self._given_region = setting("AWS_REGION", "AWS_DEFAULT_REGION") or profile.get("region")
        if not re.fullmatch(r"[\w-]*", self._given_region, re.ASCII):
            raise StorageError(
                f"{self._given_region!r} isn't a region.",
                "Set AWS_REGION, or the profile's region, to a name like eu-west-1.",
            )
        self._is_virtual_hosted = (
            switch("AWS_VIRTUAL_HOSTED_STYLE_REQUEST")
            or profile.get("addressing_style") == "virtual"
        )
        endpoint = setting("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
        endpoint = endpoint or profile.get("endpoint_url")
        self._is_amazon = not endpoint
        self.endpoint = checked_endpoint(
            endpoint or _amazon("us-east-1", self._given_region),
            "AWS_ENDPOINT_URL or the AWS profile",
        )
        self.ca_file = os.path.expanduser(setting("AWS_CA_BUNDLE") or profile.get("ca_bundle"))
        if self.ca_file and not os.path.isfile(self.ca_file):
            raise StorageError(
                f"There is no file of certificates at {self.ca_file}.",
                "Correct AWS_CA_BUNDLE, or the profile's ca_bundle.",
            )

    def log_in(self) -> Credential | None:
        if self._is_anonymous:
            return None
        if self._login:
            return self._login()
        if switch("AWS_EC2_METADATA_DISABLED") and not setting(*_MACHINE_ROLE_VARIABLES):
            raise StorageError(f"Found no credentials for s3://{self._bucket}.", self.login_hint)
        return None

    def store(self, options: Mapping[str, Any]) -> S3Store:
        url = self._bucket_url(self._region)
        config: dict[str, Any] = {
            # With this style, obstore takes the endpoint for the bucket's whole URL.
            "virtual_hosted_style_request": True,
            "endpoint": url,
            "aws_endpoint_url_s3": url,
            "region": self._region,
            "skip_signature": self._is_anonymous,
            "disable_bulk_delete": True,
            "credential_provider": self._login,
        }
        if metadata := setting("AWS_EC2_METADATA_SERVICE_ENDPOINT"):
            config["metadata_endpoint"] = metadata.rstrip("/")
        return S3Store(self._bucket, **config, **options)

    @property
    def lister(self) -> Lister | None:
        return self._list_page if self._login or self._is_anonymous else None

    def _list_page(self, prefix: str, deep: bool, marker: str, timeout: float) -> Page:
        credential = self.log_in()
        query = {
            "continuation-token": marker,
            "delimiter": "" if deep else "/",
            "encoding-type": "url",
            "list-type": "2",
            "prefix": prefix,
        }
        encoded = urlencode(sorted(pair for pair in query.items() if pair[1]), quote_via=quote)
        base = self._bucket_url(self._region) + ("/" if self._is_virtual_hosted else "")
        url = f"{base}?{encoded}"
        headers = _signed_headers(url, credential, self._region) if credential else {}
        return _page(wire.read(wire.send(url, timeout, headers, ca_file=self.ca_file)))

    @cached_property
    def _region(self) -> str:
        """A bucket on Amazon may lie outside the user's region. Even a refusal says where."""
        if self._given_region and not self._is_amazon:
            return self._given_region
        guess = self._given_region or "us-east-1"
        try:
            with wire.send(self._bucket_url(guess), 2, method="HEAD", ca_file=self.ca_file) as head:
                return head.headers.get("x-amz-bucket-region") or guess
        except Fault as fault:
            return fault.headers.get("x-amz-bucket-region") or guess

    def _bucket_url(self, region: str) -> str:
        endpoint = _amazon(region, region) if self._is_amazon else self.endpoint
        if not self._is_virtual_hosted:
            return f"{endpoint}/{self._bucket}"
        named = f"://{self._bucket}."
        return endpoint if named in endpoint else endpoint.replace("://", named)


def _amazon(region: str, users_region: str) -> str:
    suffix = ".cn" if users_region.startswith("cn-") else ""
    return f"https://s3.{region}.amazonaws.com{suffix}"


def _signed_headers(url: str, credential: Credential, region: str) -> dict[str, str]:
    """Signature version 4 for a GET whose query is already sorted and encoded."""
    parts = urlsplit(url)
    now = datetime.now(UTC).strftime("%Y%m%dT%H%M%SZ")
    no_body = hashlib.sha256().hexdigest()
    headers = {"host": parts.netloc, "x-amz-content-sha256": no_body, "x-amz-date": now}
    if switch("AWS_REQUEST_PAYER") or setting("AWS_REQUEST_PAYER").lower() == "requester":
        headers["x-amz-request-payer"] = "requester"
    if credential["token"]:
        headers["x-amz-security-token"] = credential["token"]
    names = ";".join(headers)
    lines = [f"{name}:{value}" for name, value in headers.items()]
    request = "\n".join(["GET", parts.path, parts.query, *lines, "", names, no_body])
    scope = f"{now[:8]}/{region}/s3/aws4_request"
    text = f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{hashlib.sha256(request.encode()).hexdigest()}"
    signature = f"AWS4{credential['secret_access_key']}".encode()
    for part in [*scope.split("/"), text]:
        signature = hmac.digest(signature, part.encode(), "sha256")
    headers["authorization"] = (
        f"AWS4-HMAC-SHA256 Credential={credential['access_key_id']}/{scope}, "
        f"SignedHeaders={names}, Signature={signature.hex()}"
    )
    return headers


def _page(body: bytes) -> Page:
    root = parse_listing(body, "ListBucketResult")
    decode = unquote_plus if root.findtext("{*}EncodingType") == "url" else str
    files = [
        Entry(
            decode(item.findtext("{*}Key", "")),
            int(item.findtext("{*}Size", "0")),
            version_of(item.findtext("{*}ETag")),
        )
        for item in root.iterfind("{*}Contents")
    ]
    folders = [decode(item.text or "") for item in root.iterfind("{*}CommonPrefixes/{*}Prefix")]
    marker = root.findtext("{*}NextContinuationToken", "")
    if root.findtext("{*}IsTruncated") != "true":
        return Page(files, folders)
    if not marker:
        raise StorageError(
            "The server cut a listing short, and gave no way to ask for the rest.",
            "Use a server that supports ListObjectsV2.",
        )
    return Page(files, folders, marker)
