"""What a live class consists of, without the caches and addresses that Python and libraries add."""

from enum import EnumType
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType
from typing import Any

_FIELD_TABLES = frozenset(
    {"__annotations__", "__attrs_attrs__", "__orig_bases__", "__private_attributes__"}
    | {"__dataclass_fields__", "__dataclass_params__", "__pydantic_fields__"}
)
_INCIDENTAL = frozenset(
    {"__doc__", "__module__", "__qualname__", "__firstlineno__", "__static_attributes__"}
    | {"__slotnames__", "__abstractmethods__", "_abc_impl"}
)
_METHODS = (FunctionType, staticmethod, classmethod, property)
_SCALARS = (str, bytes, int, float, bool, type(None))


def anatomy(cls: type) -> dict[str, object]:
    members = {name: value for name, value in vars(cls).items() if _counts(cls, name, value)}
    methods = {name: value for name, value in members.items() if isinstance(value, _METHODS)}
    return {
        "metaclass": type(cls),
        "bases": cls.__bases__,
        "methods": sorted(methods.items()),
        "attributes": {name: value for name, value in members.items() if name not in methods},
        "members": _enum_members(cls),
    }


def annotation_texts(annotations: object) -> list[str]:
    """Annotations that are still text, and that a library may evaluate later."""
    values = annotations.values() if isinstance(annotations, dict) else ()
    texts = []
    pending = list(values)
    for each in pending:
        if isinstance(each, str):
            texts.append(each)
        elif type(each).__module__ in ("types", "typing"):
            pending += getattr(each, "__args__", ())
            pending += filter(None, [getattr(each, "__forward_arg__", None)])
    return texts


def _counts(cls: type, name: str, value: object) -> bool:
    if name in _FIELD_TABLES:
        return bool(value)
    if name in _INCIDENTAL or name.startswith("__pydantic_"):
        return False
    if isinstance(value, GetSetDescriptorType | MemberDescriptorType) or _is_generated(value):
        return False
    if isinstance(cls, EnumType) and name[:1] == name[-1:] == "_" and name[:2] != "__":
        return isinstance(value, _METHODS)
    if name[:2] == name[-2:] == "__":
        # Libraries keep derived state under such names. The class's syntax covers the rest.
        return isinstance(value, _METHODS) or _is_plain(value)
    return True


def _is_generated(value: object) -> bool:
    """Whether attrs wrote this method from the fields. It bakes in a hash of this process."""
    code = value.__code__ if isinstance(value, FunctionType) else None
    return code is not None and code.co_filename.startswith("<attrs")


def _is_plain(value: object) -> bool:
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list | tuple | set | frozenset):
        return all(map(_is_plain, value))
    return type(value) in _SCALARS


def _enum_members(cls: type) -> dict[str, object]:
    members: dict[str, Any] = dict(cls.__members__) if isinstance(cls, EnumType) else {}
    return {name: member._value_ for name, member in members.items()}
