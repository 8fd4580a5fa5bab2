"""Classes, functions and modules inside values."""

from collections.abc import Collection, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from stepwell.fingerprint.values.annotations import ANNOTATION_ENTRIES, annotations_of
from stepwell.fingerprint.values.functions import cells_of, given_name, nested_code
from stepwell.fingerprint.values.names import (
    is_compiled,
    is_importable,
    module_of,
    origin,
    portable_name,
)
from stepwell.fingerprint.values.parts import Attributes, Parts, Refusal, Splitter, Survey

# Entries of a class that are caches, positions or addresses, or follow from the other entries.
_INCIDENTAL = frozenset(
    {
        "__abstractmethods__",
        "__dict__",
        "__doc__",
        "__firstlineno__",
        "__module__",
        "__pydantic_core_schema__",
        "__pydantic_parent_namespace__",
        "__pydantic_serializer__",
        "__pydantic_setattr_handlers__",
        "__pydantic_validator__",
        "__signature__",
        "__slotnames__",
        "__static_attributes__",
        "__weakref__",
        "_abc_impl",
        *ANNOTATION_ENTRIES,
    }
)


def _name(definition: Any, survey: Survey) -> str:
    module = module_of(definition)
    survey.note(module, definition)
    return f"{portable_name(module)}:{definition.__qualname__}"


def _class(value: type, survey: Survey) -> tuple[object, ...]:
    name = _name(value, survey)
    if is_importable(value) or is_compiled(value):
        return "class", name
    body = Attributes(item for item in vars(value).items() if item[0] not in _INCIDENTAL)
    body["__annotations__"] = Attributes(annotations_of(value))
    return "class", name, type(value), Parts(value.__bases__), Attributes(sorted(body.items()))


def _function(value: FunctionType, survey: Survey) -> tuple[object, ...]:
    name = _name(value, survey)
    if is_importable(value):
        return "function", name
    code = value.__code__
    names = sorted(set(_names_in(code)))
    captured = cells_of(value)
    home = str(value.__globals__.get("__name__", ""))
    survey.note(home, value)  # `functools.wraps` may have given it another module's name
    if origin(home) == "project":  # a library's globals are covered by its version
        used = sorted(set(_globals_in(code)) & value.__globals__.keys())
        captured |= {f"<global {name}>": value.__globals__[name] for name in used}
    return (
        "function",
        name,
        given_name(value),
        code,
        value.__defaults__,
        Attributes(value.__kwdefaults__ or {}),
        Attributes({key: _used_part(item, names, ()) for key, item in captured.items()}),
        Attributes(vars(value)),
    )


def _names_in(code: CodeType) -> Iterator[str]:
    return (name for inner in nested_code(code) for name in inner.co_names)


def _globals_in(code: CodeType) -> Iterator[str]:
    import dis

    for inner in nested_code(code):
        for instruction in dis.get_instructions(inner):
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                yield instruction.argval


def _used_part(value: object, names: Collection[str], within: tuple[object, ...]) -> object:
    """Of a project module, the attributes that some code names. Anything else, as it is."""
    if not isinstance(value, ModuleType) or origin(value.__name__) != "project":
        return value
    if value in within:
        return portable_name(value.__name__)
    members = vars(value)
    used = {name: members[name] for name in names if name in members}
    if not used or "getattr" in names:
        return value
    return Attributes(
        {key: _used_part(item, names, (*within, value)) for key, item in used.items()}
    )


def _code(value: CodeType, survey: Survey) -> tuple[object, ...]:
    return (
        "code",
        value.co_code,
        value.co_exceptiontable,
        value.co_flags,
        (value.co_argcount, value.co_posonlyargcount, value.co_kwonlyargcount),
        (value.co_names, value.co_varnames, value.co_freevars, value.co_cellvars),
        Parts(value.co_consts),
    )


def _module(value: ModuleType, survey: Survey) -> tuple[object, ...]:
    if origin(value.__name__) == "project":
        raise Refusal(
            f"all of the module {value.__name__} would have to count",
            "Pass the functions or values that are needed instead of their module.",
        )
    survey.note(value.__name__)
    return "module", value.__name__


def _method(value: Any, survey: Survey) -> tuple[object, ...]:
    if hasattr(value, "__func__"):
        return "method", value.__func__, value.__self__
    if isinstance(value.__self__, ModuleType | None) or is_importable(value):
        return "function", _name(value, survey)
    return "method", value.__name__, value.__self__


def _property(value: property, survey: Survey) -> tuple[object, ...]:
    extra = Attributes(getattr(value, "__dict__", {}))  # a subclass's
    extra.pop("__doc__", None)
    return type(value), value.fget, value.fset, value.fdel, extra


SPLITTERS: dict[str, Splitter] = {
    "builtins.type": _class,
    "builtins.function": _function,
    "builtins.code": _code,
    "builtins.module": _module,
    "builtins.method": _method,
    "builtins.builtin_function_or_method": _method,
    "builtins.staticmethod": lambda value, _: (type(value), value.__func__),
    "builtins.classmethod": lambda value, _: (type(value), value.__func__),
    "builtins.property": _property,
    "typing.TypeVar": lambda value, _: (
        type(value),
        repr(value),
        value.__bound__,
        value.__constraints__,
    ),
    "functools.cached_property": lambda value, _: (type(value), value.func),
}
