"""The entries of a `functools.cache`, which has no way of its own to read or set them.

A cached function often hands out the one object that holds a project's settings.
"""

import gc
from functools import cache
from types import CodeType, FunctionType
from typing import Any

from stepwell.fingerprint.state.imports import is_project_module

CACHE = type(cache(len))
_MOST_ENTRIES = 2000

# By the positional arguments and the named ones.
Entries = dict[tuple[tuple[Any, ...], tuple[Any, ...]], Any]


def is_own_cache(value: Any) -> bool:
    """Whether it keeps the results of a function of the project, and can be filled again."""
    function = vars(value).get("__wrapped__") if type(value) is CACHE else None
    return (
        type(function) is FunctionType
        and is_project_module(str(function.__globals__.get("__name__")))
        and not value.cache_parameters()["typed"]
        and value.cache_info().currsize <= _MOST_ENTRIES
    )


def entries_of(cached: Any) -> Entries:
    """The garbage collector lists a cache's results, its table, its function and then its mark."""
    held = gc.get_referents(cached)
    position = max(n for n, each in enumerate(held) if each is cached.__wrapped__)
    table, mark = held[position - 1], held[position + 1]
    if cached.cache_info().maxsize is not None:  # the table has only links to the results
        links = [each for each in held[: position - 1] if not _is_plumbing(each)]
        results = dict(zip(map(id, links[::2]), links[1::2], strict=True))
        table = {key: results[id(key)] for key in table}
    entries: Entries = {}
    for key, result in table.items():
        parts = key if type(key) is tuple else (key,)
        end = next((n for n, each in enumerate(parts) if each is mark), len(parts))
        entries[parts[:end], parts[end + 1 :]] = result
    return entries


def _is_plumbing(value: object) -> bool:
    return value is CACHE or (type(value) is type and value.__name__ == "_lru_list_elem")


def fill(cached: Any, entries: Entries) -> None:
    """Give a cache just these entries. For that while, its function returns what it is told."""
    function = cached.__wrapped__
    usual = function.__code__, function.__kwdefaults__
    cached.cache_clear()
    try:
        function.__code__ = _told(len(usual[0].co_freevars))
        for (args, named), result in entries.items():
            function.__kwdefaults__ = {"_result": result}
            cached(*args, **dict(zip(named[::2], named[1::2], strict=True)))
    finally:
        function.__code__, function.__kwdefaults__ = usual


@cache
def _told(cells: int) -> CodeType:
    """Return code that returns a default, and that fits a function with so many closure cells."""
    names = ", ".join(f"cell{n}" for n in range(cells))
    make = eval(f"lambda {names}: lambda *_, _result, **__: _result if 1 else [{names}]")
    code: CodeType = make(*range(cells)).__code__
    return code
