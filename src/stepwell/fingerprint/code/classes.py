"""What a live class consists of, without the caches and addresses that Python and libraries add."""

import abc
import ast
from collections.abc import Collection
from enum import EnumType
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType
from typing import Any

from stepwell.fingerprint.code.syntax import spine
from stepwell.fingerprint.values.annotations import ANNOTATION_ENTRIES

_FIELD_TABLES = frozenset(
    {"__attrs_attrs__", "__orig_bases__", "__private_attributes__"}
    | {"__dataclass_fields__", "__dataclass_params__", "__pydantic_fields__"}
)
_INCIDENTAL = frozenset(
    {"__module__", "__qualname__", "__firstlineno__", "__static_attributes__"}
    | {"__slotnames__", "__abstractmethods__", "_abc_impl", *ANNOTATION_ENTRIES}
)
_METHODS = (FunctionType, staticmethod, classmethod, property)
_SCALARS = (str, bytes, int, float, bool, type(None))


def anatomy(cls: type, written: Collection[str]) -> dict[str, object]:
    """`written` has the names that the class statement gives a value."""
    members = {name: item for name, item in vars(cls).items() if _counts(cls, name, item, written)}
    methods = {name: value for name, value in members.items() if isinstance(value, _METHODS)}
    return {
        "metaclass": type(cls),
        "bases": cls.__bases__,
        "methods": sorted(methods.items()),
        "attributes": {name: value for name, value in members.items() if name not in methods},
        "members": dict(cls.__members__) if isinstance(cls, EnumType) else {},
        "registered": _virtual_subclasses(cls),
    }


def written_names(node: ast.ClassDef) -> list[str]:
    """The names that a class statement defines or assigns, in order."""
    names = []
    pending: list[ast.AST] = list(node.body)
    for each in pending:
        if isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names.append(each.name)
        elif isinstance(each, ast.Assign):
            names += (name for target in each.targets for name in spine(target)[:1])
        elif isinstance(each, ast.AnnAssign):
            names += spine(each.target)[:1]
        elif isinstance(each, ast.If | ast.Try):
            pending += [*each.body, *each.orelse]
    return names


def option_nodes(node: ast.ClassDef) -> list[ast.AST]:
    """What the class and its methods pass to decorators and bases, which may keep it anywhere."""
    decorators = [d for each in (node, *node.body) for d in getattr(each, "decorator_list", ())]
    calls = [each for each in decorators if isinstance(each, ast.Call)]
    return [*node.keywords, *(each for call in calls for each in (*call.args, *call.keywords))]


def annotation_texts(annotations: dict[str, object]) -> list[str]:
    """Annotations that are still text, and that a library may evaluate later."""
    texts = []
    pending = list(annotations.values())
    for each in pending:
        if isinstance(each, str):
            texts.append(each)
        elif type(each).__module__ in ("types", "typing", "annotationlib"):
            pending += getattr(each, "__args__", ())
            pending += filter(None, [getattr(each, "__forward_arg__", None)])
    return texts


def _counts(cls: type, name: str, value: object, written: Collection[str]) -> bool:
    if name in _FIELD_TABLES:
        return bool(value)
    if name == "__doc__":
        return isinstance(value, property)
    if name in _INCIDENTAL or name.startswith("__pydantic_"):
        return False
    if isinstance(value, GetSetDescriptorType | MemberDescriptorType) or _is_generated(value):
        return False
    if isinstance(cls, EnumType) and name[:1] == name[-1:] == "_" and name[:2] != "__":
        return isinstance(value, _METHODS)
    if name[:2] == name[-2:] == "__":
        # Libraries keep derived state under such names.
        return name in written or _is_method(value) or _is_plain(value)
    return True


def _is_method(value: object) -> bool:
    """Whether it is one, perhaps in a wrapper such as `lru_cache` or `partialmethod`."""
    return isinstance(value, _METHODS) or type(value).__module__ == "functools"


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


def _virtual_subclasses(cls: type) -> frozenset[Any]:
    if "_abc_impl" not in vars(cls):
        return frozenset()
    return frozenset(each() for each in abc._get_dump(cls)[0])  # type: ignore[attr-defined]
