"""A target is an entry under `compute` in stepwell.yaml. It says where tagged steps run."""

from typing import Annotated, Any, cast

from msgspec import Meta, Struct

from stepwell.model.errors import UsageError
from stepwell.model.units import to_bytes, to_seconds

_LEAST_MEMORY = 4 << 20


class Bytes(int):
    """An amount of memory. A key of this type is written like `16Gi`, `16GB` or `16g`."""


class Seconds(float):
    """A length of time. A key of this type is written like `90s` or `1h30m`."""


def read_quantity(kind: type, written: Any) -> object:
    """Read `Bytes` or `Seconds`, as msgspec's `dec_hook`."""
    if kind is Bytes:
        try:
            size = to_bytes(str(written))
        except ValueError:
            size = 0
        if size < _LEAST_MEMORY:
            raise ValueError("Give an amount with a unit, such as 512Mi, 16Gi, 16GB or 16g")
        return Bytes(size)
    if kind is Seconds:
        try:
            return Seconds(to_seconds(written, "it"))
        except UsageError as error:
            raise ValueError("Give a length of time, such as 90s, 30m or 1h30m") from error
    raise NotImplementedError(kind)


def write_quantity(quantity: Bytes | Seconds) -> object:
    """Write `Bytes` or `Seconds` as a plain number, as msgspec's `enc_hook`."""
    return int(quantity) if isinstance(quantity, Bytes) else float(quantity)


class Target(Struct, kw_only=True, forbid_unknown_fields=True):
    """The keys that every compute target takes. Each backend adds its own in a subclass."""

    backend: str = "local"
    max_parallel: Annotated[
        Annotated[int, Meta(ge=1)] | None, Meta(description="Most batches at once on this target.")
    ] = None
    env: Annotated[dict[str, str], Meta(description="Variables for the steps.")] = {}
    cpus: Annotated[
        Annotated[float, Meta(gt=0)] | None, Meta(description="Cores for each step.")
    ] = None
    memory: Annotated[Bytes | None, Meta(description="Memory for each step, as 16Gi.")] = None
    gpus: Annotated[int, Meta(ge=0, description="GPUs for each step.")] = 0
    nodes: Annotated[int, Meta(ge=1, description="Machines on which each step runs together.")] = 1
    packages: Annotated[
        list[str] | None, Meta(description="The steps' own libraries, as lines for pip.")
    ] = None
    requirements: Annotated[
        str | None,
        Meta(description="Those in a requirements file, a pyproject.toml or a conda environment."),
    ] = None
    grace: Annotated[
        Seconds, Meta(description="Time for a job's step to save a checkpoint after SIGTERM.")
    ] = cast(Seconds, 20.0)

    def __post_init__(self) -> None:
        for name, text in self.env.items():
            if not name or "=" in name or "\0" in name + text:
                raise ValueError(f"`env` can't hold {name!r}; write each variable as NAME: value")

    @property
    def has_packages(self) -> bool:
        return self.packages is not None or bool(self.requirements)

    @property
    def uses_apptainer(self) -> bool:
        """Tell whether Stepwell itself starts its image, under Apptainer."""
        return False

    def resources(self) -> dict[str, float]:
        """Return what `sw.context().resources` shows."""
        asked = {"cpus": self.cpus, "memory": self.memory and int(self.memory), "gpus": self.gpus}
        asked["nodes"] = self.nodes if self.nodes > 1 else 0
        return {name: amount for name, amount in asked.items() if amount}
