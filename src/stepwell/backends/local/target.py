"""The keys of a `local` target."""

from typing import Annotated, Literal

from msgspec import Meta, field

from stepwell.config.targets import Target


class LocalTarget(Target, kw_only=True, forbid_unknown_fields=True):
    image: Annotated[str | None, Meta(description="Run steps in this container image.")] = None
    engine: Annotated[
        Literal["docker", "podman"] | None, Meta(description="Default: whichever works here.")
    ] = None
    python: Annotated[str | None, Meta(description="The Python to use, in the image or here.")] = (
        None
    )
    options: Annotated[list[str], Meta(description="More arguments for `docker run`.")] = field(
        default_factory=list
    )
