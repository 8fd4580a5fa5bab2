"""Libraries' objects that hold project code, reduced to what decides their behaviour."""

import gc
from collections.abc import Callable, Mapping
from functools import WRAPPER_ASSIGNMENTS, partial
from types import FunctionType
from typing import Any

from stepwell.fingerprint.code.kinds import class_name
from stepwell.fingerprint.values.functions import cells_of

# What `functools.wraps` copies from the wrapped function.
COPIED = frozenset(WRAPPER_ASSIGNMENTS)


def wrapper_settings(wrapper: Any) -> object:
    """What can safely be read from a library's wrapper. Its statement has to tell the rest."""
    if isinstance(wrapper, partial):
        return wrapper.func, wrapper.args, wrapper.keywords
    if not isinstance(wrapper, FunctionType):
        return None
    attributes = vars(wrapper)
    if "dispatch" in attributes and isinstance(attributes.get("registry"), Mapping):
        return dict(attributes["registry"])  # functools.singledispatch
    simple = (str, bytes, int, float, tuple, FunctionType, type)
    cells = {name: value for name, value in cells_of(wrapper).items() if isinstance(value, simple)}
    cache = attributes.get("cache")
    return cells, dict(cache) if isinstance(cache, Mapping) else None


def _lru_cache(wrapper: Any) -> object:
    """Results that were cached at import count, since they hide the reads that made them."""
    held = [each for each in gc.get_referents(wrapper) if each is not vars(wrapper)]
    entries = []
    if wrapper.cache_info().currsize:
        bounded = wrapper.cache_parameters()["maxsize"] is not None
        for each in held:
            # A bounded cache shows its entries directly, and also a table of links to them.
            links = bounded and type(each) is dict and _holds_links(each)
            if not links and not isinstance(each, type):
                entries.append(each)
    attributes = {name: item for name, item in vars(wrapper).items() if name not in COPIED}
    return attributes | {"cache_parameters": wrapper.cache_parameters()}, entries


def _holds_links(table: dict[object, object]) -> bool:
    return any(type(value).__name__ == "_lru_list_elem" for value in table.values())


def _slots(value: object) -> object:
    return {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}


def _type_adapter(adapter: Any) -> object:
    """Its schema names each type by its address, for which this puts a number."""
    numbers: dict[str, int] = {}

    def numbered(node: Any) -> object:
        if type(node) in (list, tuple):
            return type(node)(map(numbered, node))
        if type(node) is not dict:
            return node
        entries = {name: numbered(item) for name, item in node.items()}
        if node.get("type") == "default" and "default" in node:  # the user's data
            entries["default"] = node["default"]
        for name in ("ref", "schema_ref"):
            if type(node.get(name)) is str and type(node.get("type")) is str:
                entries[name] = numbers.setdefault(node[name], len(numbers))
        return entries

    return adapter._type, adapter._config, numbered(adapter.core_schema)


def _mapped_classes(registry: Any) -> object:
    """All of them, since a relationship may name another class in a string."""
    classes = frozenset(mapper.class_ for mapper in registry.mappers)
    return classes, registry.metadata, registry.type_annotation_map, registry.constructor


ESSENCES: dict[str, Callable[[Any], object]] = {
    "functools._lru_cache_wrapper": _lru_cache,
    "functools.singledispatchmethod": lambda method: method.dispatcher,
    "dataclasses.Field": _slots,
    "dataclasses._DataclassParams": _slots,
    "typing.ForwardRef": lambda reference: reference.__forward_arg__,
    "annotationlib.ForwardRef": lambda reference: reference.__forward_arg__,
    "typing.NewType": lambda alias: (alias.__name__, alias.__supertype__),
    "typing.TypeAliasType": lambda alias: (alias.__name__, alias.__value__),
    "typing.TypeVar": lambda each: (each.__name__, each.__bound__, each.__constraints__),
    "typing.ParamSpec": lambda each: each.__name__,
    "typing.TypeVarTuple": lambda each: each.__name__,
    "pydantic.type_adapter.TypeAdapter": _type_adapter,
    "sqlalchemy.orm.decl_api.registry": _mapped_classes,
    "sqlalchemy.orm.instrumentation.ClassManager": lambda each: (each.class_, each.registry),
    "os._Environ": lambda _: None,  # reads of it are watched
}
"""By class, what stands for objects that pickle only as a name, with addresses, or not at all."""


def essence_of(value: object) -> Callable[[Any], object] | None:
    return ESSENCES.get(class_name(value))
