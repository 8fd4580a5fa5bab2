"""All parts. `part.py` says how one is written."""

from importlib import import_module

MODULES = "draws repeats paths linked changes state files writers commands ignored shapes values"
PARTS = [part for name in MODULES.split() for part in import_module(f"{__name__}.{name}").PARTS]
KINDS = list(dict.fromkeys(part.kind for part in PARTS))
