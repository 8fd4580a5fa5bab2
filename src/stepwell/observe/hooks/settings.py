"""Settings libraries that copy the whole environment, and then pick from the copy."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .journal import WHOLE, Op
from .patches import Patches
from .recorder import recorder


def install(patches: Patches) -> None:
    def hook(module: str, holder: str, method: str, names: Callable[[Any], Iterable[str]]) -> None:
        def patch(loaded: Any) -> None:
            if hasattr(owner := getattr(loaded, holder, None), method):
                patches.replace(owner, method, _noting(getattr(owner, method), names))

        patches.once_imported(module, patch)

    hook("pydantic_settings", "EnvSettingsSource", "__call__", _fields)
    hook("dotenv.variables", "Variable", "resolve", lambda variable: [variable.name])


def _noting(original: Any, names: Callable[[Any], Iterable[str]]) -> Any:
    def note(owner: Any) -> None:
        try:
            found = list(names(owner))
        except Exception:  # another version, with other insides
            found = [WHOLE]
        for name in found:
            recorder.emit(Op.ENV, name)

    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if recorder.listening():
            recorder.run(note, self)
        return original(self, *args, **kwargs)

    return method


def _fields(source: Any) -> Iterator[str]:
    present = {name.upper(): name for name in os.environ}
    for field_name, field in source.settings_cls.model_fields.items():
        for _, name, _ in source._extract_field_info(field, field_name):
            yield name if source.case_sensitive else present.get(name.upper(), name.upper())
            if source.env_nested_delimiter:
                yield f"{name.upper()}{source.env_nested_delimiter}*"
