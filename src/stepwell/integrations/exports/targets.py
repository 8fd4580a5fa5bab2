"""A compute target gives the exported tasks on it their image, Python and variables."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from msgspec import defstruct
from msgspec.structs import fields

from stepwell.backends import cloud_access
from stepwell.backends.images import parse_reference
from stepwell.backends.registry import target_type
from stepwell.config.settings import DEFAULT_TARGET, Settings
from stepwell.config.targets import Target
from stepwell.model.errors import UsageError
from stepwell.model.secrecy import is_secret, secret_values
from stepwell.model.urls import without_credentials


class ExportedTarget(NamedTuple):
    """This is a compute target with its image chosen, and with the secrets left out of `env`."""

    name: str
    config: Target
    where: str  # This is its line in the config.
    image: str  # It is empty with an environment.
    environment: str  # This names one that is registered in Azure ML.
    python: str
    env: dict[str, str]


@cache
def exported_target_type(backend: str) -> type[Target]:
    """Give a target type that needs no image, as `--image` or `__default__` may supply one."""
    kind = target_type(backend)
    if not any(each.name == "image" and each.required for each in fields(kind)):
        return kind
    return defstruct(kind.__name__, [("image", str, "")], bases=(kind,), kw_only=True)  # type: ignore[return-value]


def holds_secret(text: str) -> bool:
    return without_credentials(text) != text or any(each in text for each in secret_values())


class ExportedTargets:
    """It works out each target that a step uses, so that it pins and warns only once."""

    def __init__(
        self,
        settings: Settings,
        image: str | None,
        warn: Callable[[str], None],
        *,
        has_environments: bool,
        pin: Callable[[str], str | None] | None,
    ) -> None:
        """`pin` gives an image with its digest. Without it, nothing is contacted."""
        self._settings, self._default, self._warn = settings, image, warn
        self._has_environments, self._pin = has_environments, pin
        self._targets: dict[str, ExportedTarget] = {}
        self._images: dict[str, str] = {}

    def __getitem__(self, name: str) -> ExportedTarget:
        if name not in self._targets:
            where = self._settings.lines.get(name, "")
            try:
                self._targets[name] = self._export(name, where)
            except UsageError as error:
                raise UsageError(f"'{name}': {error.message}", error.hint, where) from None
        return self._targets[name]

    def _export(self, name: str, where: str) -> ExportedTarget:
        target = source = self._settings.compute[name]
        if target.has_packages or target.nodes > 1:
            raise UsageError(
                "an export can't have `packages`, `requirements` or `nodes`",
                "Export a profile without them, or run the pipeline on the platform's backend.",
            )
        image, environment = self._runs_in(target)
        if not image and not environment:
            source = Target() if self._default else self._settings.compute[DEFAULT_TARGET]
            image, environment = (self._default, "") if self._default else self._runs_in(source)
        if not image and not environment:
            raise UsageError(
                "its steps have no image to run in",
                "Give the target an `image` with Python and Stepwell, or add --image NAME.",
            )
        python = getattr(source, "python", None) or "python3"
        if image and image not in self._images:
            self._images[image] = self._pinned(image)
        image = self._images.get(image, "")
        return ExportedTarget(
            name, target, where, image, environment, python, self._env(name, target)
        )

    def _runs_in(self, target: Target) -> tuple[str, str]:
        environment = getattr(target, "environment", None) if self._has_environments else None
        return getattr(target, "image", None) or "", environment or ""

    def _pinned(self, image: str) -> str:
        reference, lack = parse_reference(image), "has no digest"
        if reference.digest:
            return image
        if self._pin and not reference.is_local:
            if pinned := self._pin(image):
                return pinned
            lack = "has no digest, and its registry doesn't tell one"
        self._warn(
            f"the image {image} {lack}, so results are keyed on its name, and may outlive a "
            "change to it. Write it as NAME@sha256:..."
        )
        return image

    def _env(self, name: str, target: Target) -> dict[str, str]:
        env = cloud_access.store_variables(self._settings.store, target.env) | target.env
        secret = [key for key, text in env.items() if is_secret(key, text) or holds_secret(text)]
        if secret:
            self._warn(
                f"'{name}': left out of `env`, as an export holds no secrets: {', '.join(secret)}. "
                "Let the platform provide them."
            )
        return {key: text for key, text in env.items() if key not in secret}
