"""Describes the entries of a small value in words, so that a reason can say how one changed."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import PurePath
from typing import Any

from stepwell.fingerprint.files import digest_of
from stepwell.libraries import traits_of
from stepwell.model.secrecy import BLANK, blank

Outline = dict[str, str]  # By an entry's place, such as `['train']['rate']`, this has its value.

_SCALARS = (bool, int, float, str, type(None))
_MOST_ENTRIES = 200
_LONGEST = 60
_MOST_NAMED = 3


def outline_of(value: object, name: str = "") -> list[tuple[str, str, str]]:
    """List the place, the name and the text of each entry. A large value has none."""
    with suppress(LookupError, ValueError, RecursionError):
        if (
            len(found := list(islice(_entries(value, "", name), _MOST_ENTRIES + 1)))
            <= _MOST_ENTRIES
        ):
            return found
    return []


def _entries(value: Any, place: str, name: str) -> Iterator[tuple[str, str, str]]:
    kind = type(value)
    if entries := traits_of(kind).entries:
        value, kind = entries.plain(value), dict
    is_list = kind in (list, tuple) and len(value) < _MOST_ENTRIES
    if kind in _SCALARS or (is_list and all(type(each) in _SCALARS for each in value)):
        yield place, name, repr(value)
    elif issubclass(kind, PurePath):
        yield place, name, repr(str(value))
    elif is_list or (issubclass(kind, dict) and type(value) in (kind, dict)):
        for key, each in enumerate(value) if is_list else dict.items(value):
            if type(key) in _SCALARS:
                yield from _entries(each, f"{place}[{key!r}]", name if is_list else str(key))
    elif (
        "Namespace" in kind.__name__
        or dataclasses.is_dataclass(kind)
        or (kind is type and not place)
    ):
        for key, each in getattr(value, "__dict__", {}).items():
            if not key.startswith("_"):
                yield from _entries(each, f"{place}.{key}", key)


def without_secrets(entries: list[tuple[str, str, str]], secrets: list[str]) -> Outline:
    """Make an outline that may be stored. A long text leaves only a digest."""
    outline = {}
    for place, name, text in entries:
        quoted = f'"{text[1:-1]}"' if text[0] == "'" else text
        shown = blank(quoted, secrets, name)
        outline[blank(place, secrets)] = (
            shown if len(shown) <= _LONGEST else "#" + digest_of(shown)[:8]
        )
    return outline


def within(outline: Outline, places: Iterable[str]) -> Outline:
    """Keep the entries that lie at these places, or below them."""
    starts = tuple(map(_bare, places))
    return {place: text for place, text in outline.items() if _bare(place).startswith(starts)}


def difference(before: Mapping[str, str], after: Mapping[str, str]) -> str:
    """Say how an outline has changed, or return nothing if it shows no change."""
    places = [each for each in {**after, **before} if before.get(each) != after.get(each)]
    if not (before and after and places):
        return ""
    named = [_change(each, before.get(each), after.get(each)) for each in places[:_MOST_NAMED]]
    rest = f", and {len(places) - _MOST_NAMED} more" * (len(places) > _MOST_NAMED)
    return (f"changed{':' * bool(places[0])} " + ", ".join(named).strip() + rest).strip()


def _bare(place: str) -> str:
    """Spell a place the same way, whether its entries are items or attributes."""
    return place.replace("['", ".").replace("']", "") + "."


def _change(place: str, old: str | None, new: str | None) -> str:
    if old is None or new is None:
        return f"{place} {'was added' if old is None else 'is gone'}"
    is_hidden = any(each[0] == "#" or BLANK in each for each in (old, new))
    return place if is_hidden else f"{place} from {old} to {new}"
