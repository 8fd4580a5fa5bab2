"""What the subject of an "env" read stands for: one variable, a family of them, or all."""

from collections.abc import Mapping

from stepwell.observe.hooks.journal import WHOLE

# These differ from one shell prompt to the next, as Stepwell's own do from run to run.
_PASSING = frozenset({"_", "OLDPWD", "PWD", "SHLVL"})


def value_of(subject: str, environ: Mapping[str, str]) -> str | None:
    if subject != WHOLE and not subject.endswith("*"):
        return environ.get(subject)
    start = "" if subject == WHOLE else subject[:-1].upper()
    return "\0".join(
        f"{name}={value}"
        for name, value in sorted(environ.items())
        if name.upper().startswith(start)
        and name not in _PASSING
        and not name.startswith("STEPWELL_")
    )
