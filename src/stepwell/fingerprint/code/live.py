"""Nodes that read the objects of loaded modules."""

from types import FunctionType, ModuleType
from typing import Any

from stepwell.fingerprint.code.classes import annotation_texts
from stepwell.fingerprint.code.composite import Composite
from stepwell.fingerprint.code.describe import Describer
from stepwell.fingerprint.code.facts import Facts, Kind, digest_of
from stepwell.fingerprint.code.kinds import MISSING, without_step
from stepwell.fingerprint.code.modules import Module, Modules
from stepwell.fingerprint.code.reflection import follow_text
from stepwell.fingerprint.values.annotations import annotations_of
from stepwell.fingerprint.values.names import module_of
from stepwell.model.secrecy import secret_values


def read_value(facts: Facts, module: Module, name: str) -> None:
    namespace = module.namespace or {}
    value = namespace.get(name, MISSING)
    if value is MISSING:
        return
    facts.watched.append(lambda: namespace.get(name))
    part = module.part("global", name)
    if issubclass(type(value), ModuleType):  # the link for the name follows the attributes in use
        held = module.modules.of_object(value).name
        if held not in (name, f"{module.name}.{name}"):
            facts.parts.append((part, digest_of(held)))
        return
    describer = Describer(facts, module, name)
    as_written = type(value) is str and value == module.block.literal(name)
    digest = describer.literal(value) if as_written else describer.digest(value)
    if describer.home(without_step(value)) != (module, name):
        facts.parts.append((part, digest))


def read_definition(facts: Facts, module: Module, value: Any) -> None:
    qualname = value.__qualname__
    describer = Describer(facts, module, qualname.partition(".")[0])
    digest = describer.definition(value)
    if not digest and not isinstance(value, FunctionType):  # an instance that has named itself
        facts.link(Kind.BINDING, module, qualname.partition(".")[0])
        digest = describer.digest((type(value), getattr(value, "__dict__", None)))
    if digest:
        facts.parts.append((module.part("code", qualname), digest))


def read_annotations(facts: Facts, module: Module, function: FunctionType) -> None:
    if annotations := annotations_of(function):
        qualname = function.__code__.co_qualname
        digest = Describer(facts, module, qualname.partition(".")[0]).digest(annotations)
        facts.parts.append((module.part("code", qualname), digest))
        for text in annotation_texts(annotations):
            follow_text(facts, module, text)


def read_subclasses(facts: Facts, module: Module, cls: type) -> None:
    subclasses: list[type] = type.__subclasses__(cls)
    if subclasses:
        digest = Describer(facts, module, cls.__qualname__.partition(".")[0]).digest(subclasses)
        facts.parts.append((module.part("code", cls.__qualname__), digest))


def read_target(facts: Facts, modules: Modules, target: object, *, first: bool) -> None:
    """Something that was handed in. The first is marked, as two steps may reach the same code."""
    function = without_step(target)
    if issubclass(type(function), Composite):
        _read_composite(facts, modules, function, first)
        return
    named = getattr(function, "func", function)  # a partial goes by its function's name
    if not isinstance(getattr(named, "__qualname__", None), str):
        named = type(named)
    if isinstance(named, FunctionType) and named.__globals__.get("__name__") == named.__module__:
        module = modules.of_namespace(named.__globals__)
    else:
        module = modules.named(module_of(named) or "builtins")
    owner = _holder(module, target) or named.__qualname__.partition(".")[0]
    digest = Describer(facts, module, owner).digest(function)
    facts.watched.append(lambda: function)
    if module.is_project:  # it may have been loaded without a place in sys.modules
        facts.link(Kind.EFFECTS, module)
    if first or named is not function or "<" in named.__qualname__:
        facts.parts.append((module.part("code", named.__qualname__), digest_of(first, digest)))


def _read_composite(facts: Facts, modules: Modules, composite: Composite, first: bool) -> None:
    read_target(facts, modules, composite.function(), first=first)
    for home, name, value, is_secret in composite.ingredients():
        module = modules.named(home)
        digest = Describer(facts, module, name, secret_values()).digest(value)
        shown = modules.outside.conceal(digest) if is_secret else digest
        facts.parts.append((module.part("global", name), shown))
    for function in composite.set_up():
        if (module := modules.named(module_of(function))).is_project:
            facts.link(Kind.EFFECTS, module, getattr(function, "__qualname__", ""))


def _holder(module: Module, target: object) -> str:
    """The global that holds an anonymous step: its statement explains what the step captured."""
    members = list((module.namespace or {}).items()) if module.is_project else []
    function = without_step(target)
    return next((name for name, value in members if without_step(value) is function), "")
