"""Finding the digest that an image has in its registry, afresh on every run."""

import json
from collections.abc import Iterator
from contextlib import suppress
from urllib.parse import urlencode

from stepwell.backends.azure.sdk import MANAGEMENT_SCOPE, Connection, translated
from stepwell.backends.digests import registry_digest
from stepwell.backends.images import Reference, parse_reference
from stepwell.backends.logins import TOKEN_USER, Login, from_this_machine
from stepwell.filesystems.transfers import RequestError
from stepwell.filesystems.web import read_body, send
from stepwell.model.errors import StepwellError

AZURE_REGISTRY = ".azurecr.io"


def pin(name: str, connection: Connection) -> str:
    image = parse_reference(name)
    if image.is_local:
        raise StepwellError(
            f"the image {name} is only on this machine", "Push it to a registry that Azure reaches."
        )
    if digest := image.digest or registry_digest(image, _logins(image, connection)):
        return f"{image.name}@{digest}"
    raise StepwellError(
        f"the image {name} isn't in its registry, or the driver may not ask for its digest",
        "Correct its name, log in with `az login` or `docker login`, or write it with @sha256:...",
    )


def _logins(image: Reference, connection: Connection) -> Iterator[Login]:
    yield from from_this_machine(image)
    if not image.registry.endswith(AZURE_REGISTRY):
        return
    with suppress(StepwellError, RequestError, KeyError), translated(image.registry):
        token = connection.get_token(MANAGEMENT_SCOPE).token
        form = {"grant_type": "access_token", "service": image.registry, "access_token": token}
        url = f"https://{image.registry}/oauth2/exchange"
        answer = read_body(send(url, 15, method="POST", body=urlencode(form).encode()))
        yield Login(TOKEN_USER, json.loads(answer)["refresh_token"])
