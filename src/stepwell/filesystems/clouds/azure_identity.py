"""Tokens for Azure Storage: a service principal's, the `az login` user's, or the machine's."""

import json
import os
import shutil
import subprocess
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from http.client import HTTPResponse
from pathlib import Path
from urllib.parse import quote, urlencode

from stepwell.filesystems import wire
from stepwell.filesystems.clouds.cloud import Credential, checked_endpoint, setting
from stepwell.filesystems.faults import Fault, Retries
from stepwell.model.errors import StorageError

LOGIN_HINT = (
    "Set AZURE_STORAGE_CONNECTION_STRING, or AZURE_STORAGE_ACCOUNT_NAME with a key or SAS token,"
    " or run `az login` as a user with the role Storage Blob Data Contributor."
)

_RESOURCE = "https://storage.azure.com/"


def fetch_token() -> Credential:
    return _from_service_principal() or _from_cli() or managed_identity_token()


def _from_service_principal() -> Credential | None:
    tenant = setting("AZURE_STORAGE_TENANT_ID", "AZURE_TENANT_ID")
    client = setting("AZURE_STORAGE_CLIENT_ID", "AZURE_CLIENT_ID")
    secret = setting("AZURE_STORAGE_CLIENT_SECRET", "AZURE_CLIENT_SECRET")
    token_file = setting("AZURE_FEDERATED_TOKEN_FILE")
    if not (tenant and client and (secret or token_file)):
        return None
    authority = setting("AZURE_AUTHORITY_HOST") or "login.microsoftonline.com"
    authority = authority if "://" in authority else f"https://{authority}"
    url = f"{checked_endpoint(authority, 'AZURE_AUTHORITY_HOST')}/{quote(tenant)}/oauth2/v2.0/token"
    form = {"grant_type": "client_credentials", "client_id": client}
    form["scope"] = f"{_RESOURCE}.default"
    try:
        if secret:
            form["client_secret"] = secret
        else:
            form["client_assertion_type"] = "urn:ietf:params:oauth:client-assertion-type:jwt-bearer"
            form["client_assertion"] = Path(token_file).read_text().strip()
        body = urlencode(form).encode()
        return _token(lambda timeout: wire.send(url, timeout, method="POST", body=body))
    except (Fault, OSError) as error:
        raise StorageError(
            f"Can't sign in to Azure as the service principal {client} ({error}).",
            "Check AZURE_TENANT_ID, AZURE_CLIENT_ID, and AZURE_CLIENT_SECRET or the token file.",
        ) from None


def _from_cli() -> Credential | None:
    program = shutil.which("az")
    if not program or not os.path.isdir(setting("AZURE_CONFIG_DIR") or Path.home() / ".azure"):
        return None
    command = [program, "account", "get-access-token", "--resource", _RESOURCE, "--output", "json"]
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=60
        )
        return _credential(done.stdout)
    except (OSError, subprocess.SubprocessError, Fault):
        return None  # installed, but not logged in


def managed_identity_token(resource: str = _RESOURCE) -> Credential:
    query = {"resource": resource}
    client = setting("AZURE_CLIENT_ID", "DEFAULT_IDENTITY_CLIENT_ID")
    if secret := setting("IDENTITY_HEADER"):  # App Service and Container Apps
        url, headers = setting("IDENTITY_ENDPOINT"), {"X-IDENTITY-HEADER": secret}
        query |= {"api-version": "2019-08-01", "client_id": client}
    elif secret := setting("MSI_SECRET"):  # Azure Machine Learning
        url, headers = setting("MSI_ENDPOINT"), {"secret": secret}
        query |= {"api-version": "2017-09-01", "clientid": client}
    else:
        host = setting("AZURE_POD_IDENTITY_AUTHORITY_HOST") or "http://169.254.169.254"
        url, headers = f"{host.rstrip('/')}/metadata/identity/oauth2/token", {"Metadata": "true"}
        query |= {"api-version": "2018-02-01", "client_id": client}
    url += "?" + urlencode({name: value for name, value in query.items() if value})
    try:
        # Away from Azure nothing answers, so don't wait long.
        return _token(lambda timeout: wire.send(url, timeout / 2, headers, use_proxy=False))
    except (Fault, ValueError):
        raise StorageError("Found no credentials for Azure Storage.", LOGIN_HINT) from None


def _token(send: Callable[[float], HTTPResponse]) -> Credential:
    return Retries().call(lambda timeout: _credential(wire.read(send(timeout))))


def _credential(body: bytes) -> Credential:
    try:
        answer = json.loads(body)
        token = answer.get("access_token") or answer["accessToken"]
        if str(answer.get("expires_on")).isdigit():
            expires_at = datetime.fromtimestamp(int(answer["expires_on"]), UTC)
        else:
            expires_at = datetime.now(UTC) + timedelta(seconds=int(answer.get("expires_in", 300)))
    except (ValueError, KeyError, AttributeError):
        raise Fault("the answer held no token") from None
    return {"token": token, "expires_at": expires_at}
