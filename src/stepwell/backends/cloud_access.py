"""This module picks the driver's settings that lead a job in a container to the same buckets."""

import ipaddress
import os
import re
from collections.abc import Iterable, Mapping

from stepwell.model.urls import CLOUD_OF_SCHEME, scheme_of

ENDPOINT_VARIABLES = {
    "s3": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
    "az": (
        "AZURE_STORAGE_CONNECTION_STRING",
        "AZURE_STORAGE_ENDPOINT",
        "AZURE_STORAGE_SERVICE_ENDPOINT",
        "AZURE_ENDPOINT",
        "AZURE_STORAGE_USE_EMULATOR",
    ),
    "gs": ("STORAGE_EMULATOR_HOST", "GOOGLE_BASE_URL"),
}
# These say where the store is, but not who may use it: the driver's keys stay with the driver.
_LOCATION_VARIABLES = {
    "s3": ("AWS_REGION", "AWS_DEFAULT_REGION", "AWS_VIRTUAL_HOSTED_STYLE_REQUEST"),
    "az": ("AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT"),
    "gs": (),
}

_IMPLYING_AN_ENDPOINT = ("AZURE_STORAGE_CONNECTION_STRING", "AZURE_STORAGE_USE_EMULATOR")
_PREFIXES = ("AWS_", "AZURE_", "AZURITE_", "GOOGLE_", "GCE_", "STORAGE_EMULATOR_HOST")
_FILE_VARIABLE = r".*_FILE|AWS_CA_BUNDLE|GOOGLE_(APPLICATION_CREDENTIALS|SERVICE_ACCOUNT(_PATH)?)"
_DEFAULT_FILES = {
    "s3": {
        "AWS_CONFIG_FILE": "~/.aws/config",
        "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials",
    },
    "gs": {
        "GOOGLE_APPLICATION_CREDENTIALS": "~/.config/gcloud/application_default_credentials.json"
    },
}


def cloud_of(store: str) -> str:
    """Give `s3`, `az` or `gs` for a store in a bucket, and "" for a folder."""
    return CLOUD_OF_SCHEME.get(scheme_of(store), "")


def cloud_variables(store: str) -> dict[str, str]:
    """Give the driver's settings for all clouds, since a step's data may lie on any of them.

    Files of logins are named by absolute paths. Those that lie in the home folder are added for the
    cloud that is in use.
    """
    given = {name: value for name, value in os.environ.items() if name.startswith(_PREFIXES)}
    clouds = [cloud_of(store), "s3" if "AWS_PROFILE" in given else ""]
    files = {name: path for cloud in clouds for name, path in _DEFAULT_FILES.get(cloud, {}).items()}
    return given | login_files(files | given)


def store_variables(store: str, own: Iterable[str], *, loopback: bool = False) -> dict[str, str]:
    """Give the variables that locate the store, without keys, unless the job has its `own`.

    An endpoint on this machine would lead a job to itself, so it is left out unless `loopback`.
    """
    if not (cloud := cloud_of(store)):
        return {}
    taken, groups = set(own), [_LOCATION_VARIABLES[cloud]]
    if loopback or not loopback_endpoint(cloud, os.environ):
        groups.append(ENDPOINT_VARIABLES[cloud])
    names = [name for group in groups if taken.isdisjoint(group) for name in group]
    found = {name: os.environ[name] for name in names if os.environ.get(name)}
    implied = [found.pop(name, "") for name in _IMPLYING_AN_ENDPOINT]
    if any(implied) and taken.isdisjoint(_LOCATION_VARIABLES[cloud]):
        from stepwell.filesystems.clouds.azure import Azure
        from stepwell.filesystems.clouds.cloud import parse_bucket_url

        found["AZURE_STORAGE_ENDPOINT"] = Azure(parse_bucket_url(store)[0]).endpoint
    return found


def login_files(variables: Mapping[str, str]) -> dict[str, str]:
    """Pick the variables that name a file that exists, and make its path absolute."""
    paths = {
        name: os.path.abspath(os.path.expanduser(value))
        for name, value in variables.items()
        if re.fullmatch(_FILE_VARIABLE, name)
    }
    return {name: path for name, path in paths.items() if os.path.isfile(path)}


def loopback_endpoint(cloud: str, variables: Mapping[str, str]) -> str:
    """Give the host at which these variables seek the cloud, if that is the asking machine."""
    name = next((name for name in ENDPOINT_VARIABLES[cloud] if variables.get(name)), "")
    endpoint = variables.get(name, "").strip()
    if name == "AZURE_STORAGE_USE_EMULATOR":
        is_on = endpoint.lower() in ("1", "true", "yes", "on")
        endpoint = variables.get("AZURITE_BLOB_STORAGE_URL", "127.0.0.1") if is_on else ""
    elif name == "AZURE_STORAGE_CONNECTION_STRING":
        field = re.search(r"(?i)(?:BlobEndpoint|ProxyUri)=([^;]+)", endpoint)
        is_emulator = "usedevelopmentstorage=true" in endpoint.lower()
        endpoint = field[1] if field else "127.0.0.1" if is_emulator else ""
    elif cloud == "s3" and not endpoint:
        endpoint = _profile_endpoint(variables)
    host = re.sub(r"^\w+://|/.*", "", endpoint)
    return host if is_loopback(host) else ""


def is_loopback(host_and_port: str) -> bool:
    host = re.sub(r":\d+$", "", host_and_port).strip("[]").lower()
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return address.is_loopback or address.is_unspecified


def _profile_endpoint(variables: Mapping[str, str]) -> str:
    if "AWS_CONFIG_FILE" not in login_files(variables):
        return ""
    from stepwell.filesystems.clouds.s3 import AwsProfile

    return AwsProfile().get("endpoint_url")
