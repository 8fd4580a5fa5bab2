"""Instances of any class, taken apart as pickle would, but for what is incidental in them."""

import copyreg
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from types import MemberDescriptorType
from typing import Any

from stepwell.fingerprint.values.names import (
    global_generator,
    lineage,
    look_up,
    module_of,
    origin,
    per_class,
    portable_name,
)
from stepwell.fingerprint.values.parts import Attributes, Named, Parts, Refusal, Splitter, Survey

# The newest protocol under which no class hands out views of raw buffers.
_PROTOCOL = 4
# Libraries' attributes that are caches, addresses or facts about the machine.
_INCIDENTAL = {
    "builtins.object": ("_attrs_cached_hash",),
    "networkx.Graph": ("__networkx_cache__",),
    "pandas.ExtensionDtype": ("_cache",),
    "pandas.ExtensionArray": ("_cache", "_readonly"),
    "pydantic.Decorator": ("cls_ref",),
    "scipy._spbase": ("_has_canonical_format", "_has_sorted_indices", "has_canonical_format"),
    "sklearn.Bunch": ("_deprecated_key_to_warnings",),
    "sklearn._BaseKMeans": ("_n_threads",),
    "sklearn._BinMapper": ("n_threads", "max_n_threads"),
    "sklearn._VectorizerMixin": ("_stop_words_id",),
}


def split_object(value: Any, survey: Survey) -> tuple[object, ...]:
    kind = type(value)
    reducer = copyreg.dispatch_table.get(kind)
    recipe: Any = reducer(value) if reducer else value.__reduce_ex__(_PROTOCOL)
    if isinstance(recipe, str):
        return _singleton(value, recipe, survey)
    build, arguments, *optional = recipe
    state, items, pairs, restore = (*optional, None, None, None, None)[:4]
    parts = [kind, build, len(arguments), *arguments, _tidy(kind, state), restore]
    if items is not None:
        parts.append(tuple(items))
    if pairs is not None:
        parts += "pairs", Parts(part for pair in pairs for part in pair)
    if not survey.stored and _is_project_class(kind):
        if hidden := _hidden(value, state):
            parts.append(hidden)
        if items is None and pairs is None and isinstance(value, dict | list):
            parts.append(dict.copy(value) if isinstance(value, dict) else list.copy(value))
    return tuple(parts)


def own_attributes(value: object) -> Attributes:
    """An instance's dict, and the slots that project classes declare."""
    kind = type(value)
    attributes = _tidy_attributes(kind, getattr(value, "__dict__", {}))
    for slot in _project_slots(kind):
        with suppress(AttributeError):
            attributes[slot.__name__] = slot.__get__(value)
    return attributes


def _tidy(kind: type, state: object) -> object:
    if type(state) is dict:
        return _tidy_attributes(kind, state) or None
    if type(state) is tuple or type(state) is list:  # such as the dict and the slots
        return Parts(_tidy_attributes(kind, part) if type(part) is dict else part for part in state)
    return state


def _tidy_attributes(kind: type, state: Mapping[Any, object]) -> Attributes:
    attributes = Attributes(state)
    for name in _incidental(kind):
        attributes.pop(name, None)
    return attributes


@per_class
def _incidental(kind: type) -> tuple[str, ...]:
    names = [name for base in lineage(kind) for name in _INCIDENTAL.get(base, ())]
    # A project's own cached property does count: it may hold what a file said at the time.
    for base in kind.__mro__:
        if origin(module_of(base)) != "project":
            names += (
                name
                for name, member in vars(base).items()
                if isinstance(member, cached_property) and getattr(kind, name, None) is member
            )
    return tuple(names)


@per_class
def _is_project_class(kind: type) -> bool:
    return bool(module_of(kind)) and origin(module_of(kind)) == "project"


@per_class
def _project_slots(kind: type) -> tuple[MemberDescriptorType, ...]:
    bases = (base for base in kind.__mro__ if "__slots__" in vars(base) and _is_project_class(base))
    members = (member for base in bases for member in vars(base).values())
    return tuple(
        member
        for member in members
        if isinstance(member, MemberDescriptorType) and member.__name__ not in _incidental(kind)
    )


def _hidden(value: object, state: object) -> Attributes:
    """What a project class keeps from pickle. A step that uses the live object still sees it."""
    shown = state if isinstance(state, dict) else {}
    return Attributes(
        (name, item)
        for name, item in own_attributes(value).items()
        if name not in shown or shown[name] is not item
    )


def _singleton(value: object, name: str, survey: Survey) -> tuple[object, ...]:
    """Something that pickles as its name, such as a ufunc or a cached function."""
    module = module_of(value)
    if look_up(module, name) is not value:
        if hasattr(value, "__wrapped__"):
            return type(value), value.__wrapped__
        module = _exporter(value, name)
    survey.note(module, value if hasattr(value, "__qualname__") else None)
    state = own_attributes(value) if _is_project_class(type(value)) else None
    return Named(("named", portable_name(module), name, state))


def _exporter(value: object, name: str) -> str:
    """The package that has this object under this name."""
    for module in (module_of(type(value)), *sorted(sys.modules)):
        members = getattr(sys.modules.get(module), "__dict__", {})
        if members.get(name) is value and origin(module) != "project":
            return module.partition(".")[0]
    raise Refusal("it has neither a name that leads to it nor a state that can be read")


def _with_attributes(content: Callable[[Any], object]) -> Splitter:
    return lambda value, _: (type(value), content(value), own_attributes(value))


def split_generator(value: object, survey: Survey) -> tuple[object, ...]:
    if name := global_generator(value):
        survey.note(name.partition(":")[0])
        return Named((name,))
    return split_object(value, survey)


def _enum(value: Any, survey: Survey) -> tuple[object, ...]:
    # The enum module's own attributes have an underscore at both ends.
    extra = Attributes(item for item in vars(value).items() if not item[0][0] == item[0][-1] == "_")
    return type(value), value._name_, value._value_, extra


SPLITTERS: dict[str, Splitter] = {
    "builtins.set": _with_attributes(frozenset),
    "builtins.frozenset": _with_attributes(frozenset),
    "builtins.dict_keys": _with_attributes(tuple),
    "builtins.dict_values": _with_attributes(tuple),
    "builtins.dict_items": _with_attributes(tuple),
    "builtins.mappingproxy": _with_attributes(lambda proxy: Parts(proxy.items())),
    "builtins.memoryview": _with_attributes(lambda view: (view.format, view.shape, bytes(view))),
    "_struct.Struct": _with_attributes(lambda layout: layout.format),
    "enum.Enum": _enum,
    "functools.partial": _with_attributes(
        lambda call: Attributes(func=call.func, args=call.args, keywords=Attributes(call.keywords))
    ),
    "pathlib.PurePath": _with_attributes(str),
    "random.Random": split_generator,
    # The state starts with the nodes, which hold addresses and follow from the rest.
    "scipy.cKDTree": _with_attributes(lambda tree: Parts(tree.__getstate__()[1:])),
    "weakref.ReferenceType": lambda reference, _: (type(reference), reference()),
    "_weakrefset.WeakSet": lambda members, _: (type(members), frozenset(members)),
}
