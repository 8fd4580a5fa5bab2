"""A step's options are checked here, at the moment when the user gives them."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from stepwell.model.errors import UsageError
from stepwell.model.names import suggest
from stepwell.model.units import to_seconds

OBSERVERS = ("auto", "python")
_TARGET_SETTINGS = ("backend", "image", "cpu", "cpus", "gpu", "gpus", "memory", "resources")


class Options(NamedTuple):
    """The checked options of a step, as `@sw.step(...)` and `.options(...)` set them.

    The manual says what each one does. Times are in seconds.
    """

    name: str = ""
    tags: tuple[str, ...] = ()
    cache: bool | None = None
    max_age: float | None = None
    ignore: tuple[str, ...] = ()
    env: tuple[str, ...] = ()
    observe: str | None = None
    retries: int = 0
    timeout: float | None = None
    max_parallel: int | None = None
    allow_failures: int | float = 0
    untracked: tuple[str, ...] = ()

    def changed(self, given: Mapping[str, object]) -> "Options":
        """Return a copy with these options checked and set. None restores a default."""
        checked: dict[str, Any] = {}
        for option, value in given.items():
            if option not in _CHECKS:
                hint = suggest(option, [*_CHECKS, "after"], "options")
                if option in _TARGET_SETTINGS:
                    hint = (
                        "Tag the step, and set this for the tag under `compute` in stepwell.yaml."
                    )
                raise UsageError(f"'{option}' isn't an option", hint)
            default = self._field_defaults[option]
            checked[option] = default if value is None else _CHECKS[option](value, option)
        return self._replace(**checked)

    def failures_allowed(self, items: int) -> int:
        """Return how many items may fail in a map of this size."""
        if isinstance(self.allow_failures, float):
            return int(self.allow_failures * items + 1e-9)
        return self.allow_failures


def _refusal(value: object, option: str, wanted: str) -> UsageError:
    return UsageError(f"{option}={value!r} isn't valid", f"Give {wanted}.")


def _name(value: object, option: str) -> str:
    if not isinstance(value, str) or not value.strip():
        raise _refusal(value, option, "some text")
    return value


def names(value: object, option: str) -> tuple[str, ...]:
    """Check an option that takes one name or several."""
    listed = [value] if isinstance(value, str) else value
    if not isinstance(listed, list | tuple | set | frozenset) or not all(
        isinstance(name, str) for name in listed
    ):
        raise _refusal(value, option, "a list of strings")
    return tuple(listed)


def _switch(value: object, option: str) -> bool:
    if not isinstance(value, bool):
        raise _refusal(value, option, "True or False")
    return value


def _observer(value: object, option: str) -> object:
    if value not in OBSERVERS:
        raise _refusal(value, option, '"auto" or "python"')
    return value


def _at_least(minimum: int) -> Callable[[object, str], int]:
    def check(value: object, option: str) -> int:
        if type(value) is not int or value < minimum:
            raise _refusal(value, option, f"a whole number, {minimum} or more")
        return value

    return check


def _time_limit(value: object, option: str) -> float:
    seconds = to_seconds(value, option)
    if not seconds:
        raise _refusal(value, option, "a time above zero, or None for no limit")
    return seconds


def _share(value: object, option: str) -> object:
    if isinstance(value, bool):
        return float(value)
    if (type(value) is int and value >= 0) or (type(value) is float and 0 <= value <= 1):
        return value
    raise _refusal(value, option, "a count such as 3, or a fraction such as 0.05")


_CHECKS: dict[str, Callable[[object, str], object]] = {
    "name": _name,
    "tags": names,
    "cache": _switch,
    "max_age": to_seconds,
    "ignore": names,
    "env": names,
    "untracked": names,
    "observe": _observer,
    "retries": _at_least(0),
    "timeout": _time_limit,
    "max_parallel": _at_least(1),
    "allow_failures": _share,
}
