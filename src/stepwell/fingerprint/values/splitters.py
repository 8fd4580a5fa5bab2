"""Takes an object apart into the pieces that its digest is made of.

An instance is split as pickle would split it, but without what is incidental in it. Classes,
functions and some types of the standard library have their own way, and adapters add libraries'.
"""

import copyreg
import inspect
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from types import CodeType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

from blake3 import blake3

from stepwell.fingerprint.values.introspection import (
    ANNOTATION_ENTRIES,
    annotations_of,
    cells_of,
    given_name,
    global_generator,
    nature,
    nested_code,
)
from stepwell.fingerprint.values.names import (
    SCALARS,
    is_compiled,
    is_importable,
    lineage,
    look_up,
    module_of,
    origin,
    per_class,
    portable_name,
)
from stepwell.fingerprint.values.plain import ScalarEncoder
from stepwell.libraries import loaded_facts, traits_of
from stepwell.libraries.interface import Attributes, DigestContext, Parts, Refusal

_CELLS_PER_BATCH = 1 << 14
_PROTOCOL = 4  # Under any newer one, classes hand out views of raw buffers.
# These entries of a class are caches, positions or addresses, or follow from the other entries.
_INCIDENTAL_ENTRIES = ANNOTATION_ENTRIES | {
    *("__abstractmethods__", "__dict__", "__doc__", "__firstlineno__", "__module__"),
    *("__signature__", "__slotnames__", "__static_attributes__", "__weakref__", "_abc_impl"),
}


class Singleton(tuple[object, ...]):
    """The pieces of an object of which there is only one, so that sharing it says nothing."""

    __slots__ = ()


class Survey(ScalarEncoder, DigestContext):
    """The settings of one digest, and the code, libraries and texts that it has met so far."""

    def __init__(self, root: str, secrets: Collection[str], stored: bool) -> None:
        super().__init__(root, secrets)
        self.stored = stored
        self.definitions: dict[int, object] = {}  # These classes and functions aren't Python's.
        self.modules = set()

    def note(self, module: str, definition: object = None) -> None:
        """Remember that the value depends on a module, and perhaps on a definition in it."""
        if module and origin(module) != "python":
            self.modules.add(portable_name(module).partition(".")[0])
            if definition is not None:
                self.definitions[id(definition)] = definition

    def cells(self, count: int, batch: Callable[[int, int], list[object]]) -> Parts:
        batches: list[object] = []
        for start in range(0, count, _CELLS_PER_BATCH):
            cells = batch(start, min(start + _CELLS_PER_BATCH, count))
            if SCALARS.issuperset(map(type, cells)):
                batches.append(blake3(self.encode(cells)).digest())
            else:
                batches.append(Parts(cells))
        return Parts(batches)

    def split_object(self, value: Any) -> tuple[object, ...]:
        return _instance(value, self)

    def attributes(self, value: object) -> Attributes:
        return own_attributes(value)


_Splitter = Callable[[Any, Survey], tuple[object, ...]]


@per_class
def splitter(kind: type) -> _Splitter:
    """Return the function that takes apart the instances of a class."""
    if nature(kind):
        return _opaque
    traits = traits_of(kind)
    standard = (_STANDARD[name] for name in lineage(kind) if name in _STANDARD)
    return traits.split or next(standard, _generator if traits.generator else _instance)


@per_class
def has_identity(kind: type) -> bool:
    """Tell whether two equal instances may differ from one that is used twice."""
    names = set(lineage(kind))
    if names & {"builtins.type", "builtins.function", "datetime.tzinfo"} or nature(kind):
        return False
    method: object = kind.__hash__
    return method is None or method is object.__hash__ or traits_of(kind).has_identity


def _opaque(value: Any, survey: Survey) -> tuple[object, ...]:
    what = nature(type(value))
    if what not in ("logger", "lock"):
        raise Refusal(f"this {what} is not data")
    name = getattr(value, "__dict__", {}).get("name") if what == "logger" else None
    return type(value), portable_name(name) if isinstance(name, str) else None


def _instance(value: Any, survey: Survey) -> tuple[object, ...]:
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
    elif not survey.stored and (added := _added(value, state)):
        parts.append(added)
    return tuple(parts)


def own_attributes(value: object) -> Attributes:
    """Return an instance's dict and the slots that project classes declare, without incidentals."""
    kind = type(value)
    attributes = _tidy_attributes(kind, getattr(value, "__dict__", {}))
    for slot in _project_slots(kind):
        with suppress(AttributeError):
            attributes[slot.__name__] = slot.__get__(value)
    return attributes


def _tidy(kind: type, state: object) -> object:
    if type(state) is dict:
        return _tidy_attributes(kind, state) or None
    if type(state) is tuple or type(state) is list:  # It may be the dict and the slots.
        return Parts(_tidy_attributes(kind, part) if type(part) is dict else part for part in state)
    return state


def _tidy_attributes(kind: type, state: Mapping[Any, object]) -> Attributes:
    attributes = Attributes(state)
    for name in _incidental(kind):
        attributes.pop(name, None)
    return attributes


@per_class
def _incidental(kind: type) -> tuple[str, ...]:
    names = [*traits_of(kind).incidental, *loaded_facts("instance_caches")]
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
    """Return what a project class keeps from pickle, which a step with the live object sees."""
    shown = state if isinstance(state, dict) else {}
    return Attributes(
        (name, item)
        for name, item in own_attributes(value).items()
        if name not in shown or shown[name] is not item
    )


def _added(value: object, state: object) -> Attributes:
    """Return the attributes that a user has put on a library's object, if pickle drops them."""
    names = getattr(value, "__dict__", None)
    if (
        not names
        or type(names) is not dict
        or (type(state) is dict and names.keys() <= state.keys())
    ):
        return Attributes()
    own = _spelled_by(type(value))
    hidden = _hidden(value, state).items()
    return Attributes(
        e for e in hidden if type(e[0]) is str and e[0][:1] != "_" and e[0] not in own
    )


@per_class
def _spelled_by(kind: type) -> frozenset[object]:
    """Return the names that a class has, or that its methods spell."""
    members = [each for base in kind.__mro__ for each in vars(base).values()]
    functions = (inspect.unwrap(each) for each in members if type(each) is FunctionType)
    codes = [c for e in functions if type(e) is FunctionType for c in nested_code(e.__code__)]
    texts = (each for code in codes for each in code.co_consts if type(each) is str)
    return frozenset([*dir(kind), *texts, *(name for code in codes for name in code.co_names)])


def _singleton(value: object, name: str, survey: Survey) -> tuple[object, ...]:
    """Split something that pickles as its name, such as a ufunc or a cached function."""
    module = module_of(value)
    if look_up(module, name) is not value:
        if hasattr(value, "__wrapped__"):
            return type(value), value.__wrapped__
        module = _exporter(value, name)
    survey.note(module, value if hasattr(value, "__qualname__") else None)
    state = own_attributes(value) if _is_project_class(type(value)) else None
    return Singleton(("named", portable_name(module), name, state))


def _exporter(value: object, name: str) -> str:
    """Find the package that has this object under this name."""
    for module in (module_of(type(value)), *sorted(sys.modules)):
        members = getattr(sys.modules.get(module), "__dict__", {})
        if members.get(name) is value and origin(module) != "project":
            return module.partition(".")[0]
    raise Refusal("it has neither a name that leads to it nor a state that can be read")


def _with_attributes(content: Callable[[Any], object]) -> _Splitter:
    return lambda value, _: (type(value), content(value), own_attributes(value))


def _generator(value: object, survey: Survey) -> tuple[object, ...]:
    if name := global_generator(value):
        survey.note(name.partition(":")[0])
        return Singleton((name,))
    return _instance(value, survey)


def _enum(value: Any, survey: Survey) -> tuple[object, ...]:
    # The enum module's own attributes have an underscore at both ends.
    extra = Attributes(item for item in vars(value).items() if not item[0][0] == item[0][-1] == "_")
    return type(value), value._name_, value._value_, extra


def _name(definition: Any, survey: Survey) -> str:
    module = module_of(definition)
    survey.note(module, definition)
    return f"{portable_name(module)}:{definition.__qualname__}"


def _class(value: type, survey: Survey) -> tuple[object, ...]:
    name = _name(value, survey)
    if is_importable(value) or is_compiled(value):
        return "class", name
    incidental = _INCIDENTAL_ENTRIES.union(loaded_facts("unstable_entries"))
    body = Attributes(item for item in vars(value).items() if item[0] not in incidental)
    body["__annotations__"] = Attributes(annotations_of(value))
    return "class", name, type(value), Parts(value.__bases__), Attributes(sorted(body.items()))


def _function(value: FunctionType, survey: Survey) -> tuple[object, ...]:
    name = _name(value, survey)
    if is_importable(value):
        return "function", name
    code = value.__code__
    names = sorted({name for inner in nested_code(code) for name in inner.co_names})
    captured = cells_of(value)
    home = str(value.__globals__.get("__name__", ""))
    survey.note(home, value)  # `functools.wraps` may have given it another module.
    if origin(home) == "project":  # A library's version covers its globals.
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


def _globals_in(code: CodeType) -> Iterator[str]:
    import dis

    for inner in nested_code(code):
        for instruction in dis.get_instructions(inner):
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                yield instruction.argval


def _used_part(value: object, names: Collection[str], within: tuple[object, ...]) -> object:
    """Narrow a project module to the attributes that some code names. Keep anything else whole."""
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
    extra = Attributes(getattr(value, "__dict__", {}))  # A subclass may have attributes.
    extra.pop("__doc__", None)
    return type(value), value.fget, value.fset, value.fdel, extra


_STANDARD: dict[str, _Splitter] = {
    "builtins.type": _class,
    "builtins.function": _function,
    "builtins.code": _code,
    "builtins.module": _module,
    "builtins.method": _method,
    "builtins.builtin_function_or_method": _method,
    "builtins.staticmethod": lambda value, _: (type(value), value.__func__),
    "builtins.classmethod": lambda value, _: (type(value), value.__func__),
    "builtins.property": _property,
    "builtins.set": _with_attributes(frozenset),
    "builtins.frozenset": _with_attributes(frozenset),
    "builtins.dict_keys": _with_attributes(tuple),
    "builtins.dict_values": _with_attributes(tuple),
    "builtins.dict_items": _with_attributes(tuple),
    "builtins.mappingproxy": _with_attributes(lambda proxy: Parts(proxy.items())),
    "builtins.memoryview": _with_attributes(lambda view: (view.format, view.shape, bytes(view))),
    "_struct.Struct": _with_attributes(lambda layout: layout.format),
    "_weakrefset.WeakSet": lambda members, _: (type(members), frozenset(members)),
    "enum.Enum": _enum,
    "functools.cached_property": lambda value, _: (type(value), value.func),
    "functools.partial": _with_attributes(
        lambda call: Attributes(func=call.func, args=call.args, keywords=Attributes(call.keywords))
    ),
    "pathlib.PurePath": _with_attributes(str),
    "random.Random": _generator,
    "typing.TypeVar": lambda each, _: (
        type(each),
        repr(each),
        each.__bound__,
        each.__constraints__,
    ),
    "weakref.ReferenceType": lambda reference, _: (type(reference), reference()),
}
