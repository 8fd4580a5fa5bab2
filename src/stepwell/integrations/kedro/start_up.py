"""What the hooks before the nodes read. They may hand it to a library, so every node depends on it.

They run whenever the project is loaded, so it is enough to note what they read this time.
"""

import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from types import FrameType, SimpleNamespace
from typing import Any

from stepwell.fingerprint.files import digest_file
from stepwell.fingerprint.values.plain import plain_json
from stepwell.integrations.kedro.entries import is_parameter, state_of
from stepwell.integrations.kedro.hooks import BEFORE_THE_NODES, Hooks
from stepwell.integrations.kedro.lookups import (
    Attribute,
    Route,
    routes_of_argument,
    routes_of_result,
)
from stepwell.model.secrecy import holds_secrets
from stepwell.observe.hooks.places import is_noise
from stepwell.observe.scope import Scope

# These keep records of a run, and read other things in each.
_REPORTERS = ("kedro_mlflow", "kedro_viz", "mlflow", "wandb", "neptune", "comet_ml", "git")
# What these read is code, or counts by itself where a node uses it.
_LOADERS = ("importlib", "linecache", "logging", "dotenv")
_UNCOUNTED_CONFIGURATION = ("credentials", "logging")
_PARAMETER = re.compile(
    r"((conf\.)?parameters(\.parameters|\.params:)?|params:|.*runtime_params)\.?(?P<name>.*)"
)


class StartUp:
    """Make it before any hook has run."""

    def __init__(self, manager: Any, hooks: Hooks, root: Path) -> None:
        self.read: dict[str, object] = {}
        self._hooks = hooks
        self._scope = Scope(root, ())
        self._calls: list[ExitStack] = []
        self._catalogs: list[Any] = []
        self._is_audited = self._is_watching = self._is_in_kedro = False
        self._opened: dict[str, bool] = {}  # whether it was only read
        manager.add_hookcall_monitoring(self._before, self._after)

    @property
    def parameters(self) -> list[str]:
        """The names of those that were read. An empty one stands for all."""
        return [found["name"] for name in self.read if (found := _PARAMETER.fullmatch(name))]

    def _before(self, hook: str, implementations: list[Any], arguments: Mapping[str, Any]) -> None:
        if hook not in BEFORE_THE_NODES:
            return
        self._calls.append(stack := ExitStack())
        if "catalog" in arguments:
            self._catalogs.append(arguments["catalog"])
        theirs = [
            each
            for each in implementations
            if _package(getattr(each.function, "__module__", "")) not in ("stepwell", *_REPORTERS)
        ]
        for each in theirs:
            self._note_arguments(each, arguments)
        if theirs and not self._is_watching:
            self._watch(stack)

    def _after(self, outcome: object, hook: str, *_: object) -> None:
        if hook in BEFORE_THE_NODES:
            self._calls.pop().close()

    def _note_arguments(self, implementation: Any, arguments: Mapping[str, Any]) -> None:
        function = getattr(implementation.function, "__func__", implementation.function)
        for name in implementation.argnames:
            if (value := _settings_in(name, arguments[name])) is not None:
                for route in routes_of_argument(function, name):
                    self._note(name, value, route)
        if inspect.ismethod(implementation.function) and inspect.isfunction(function):
            kind, state = type(implementation.plugin), self._hooks.as_made(implementation.plugin)
            plain = {name: each for name, each in state.items() if plain_json(each) is not None}
            for route in routes_of_argument(function, function.__code__.co_varnames[0]):
                # Its other methods may take anything.
                is_method = not route or hasattr(getattr(kind, str(route[0]), None), "__get__")
                for each in [(Attribute(name),) for name in plain] if is_method else [route]:
                    self._note(kind.__qualname__, SimpleNamespace(**plain), each)

    def _note(self, name: str, value: object, route: Route) -> None:
        for key in route:
            if type(value) is SimpleNamespace:
                value = vars(value).get(str(key), SimpleNamespace())
            elif type(value) is dict and not isinstance(key, Attribute):
                if key not in value:
                    return
                value = value[key]
            else:
                break
            name = f"{name}.{key}"
        if type(value) is not SimpleNamespace:
            self.read.setdefault(name, state_of(value))

    def _watch(self, stack: ExitStack) -> None:
        from kedro.framework.project import settings
        from kedro.io import MemoryDataset

        if not self._is_audited:  # an audit hook can't be removed
            self._is_audited = True
            sys.addaudithook(self._audit)
        self._is_watching = True
        stack.callback(self._note_files)
        stack.callback(setattr, self, "_is_watching", False)
        context, loader = settings.CONTEXT_CLASS, settings.CONFIG_LOADER_CLASS
        params = self._watched(context.params.__get__, lambda _: "parameters")
        _replace(stack, context, "params", property(params, getattr(context.params, "fset", None)))
        _replace(stack, loader, "__getitem__", self._watched(loader.__getitem__, _configuration))
        _replace(stack, MemoryDataset, "load", self._watched(MemoryDataset.load, self._parameter))

    def _parameter(self, dataset: object) -> str:
        held = (each for catalog in self._catalogs for each in catalog._datasets.items())
        return next((name for name, each in held if each is dataset and is_parameter(name)), "")

    def _watched(self, get: Callable[..., Any], name_of: Callable[..., str]) -> Callable[..., Any]:
        def watched(*arguments: Any) -> Any:
            was_in_kedro, self._is_in_kedro = self._is_in_kedro, True
            try:
                value = get(*arguments)
                frame = None if was_in_kedro else _asker(sys._getframe(1))
                if frame and (name := name_of(*arguments)):
                    for route in routes_of_result(frame):
                        self._note(name, value, route)
                return value
            finally:
                self._is_in_kedro = was_in_kedro

        return watched

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or not self._is_watching or self._is_in_kedro:
            return
        path, _, flags = arguments
        packages = set(_packages(sys._getframe(1)))
        if not isinstance(path, int) and packages.isdisjoint(_REPORTERS + _LOADERS):
            path = os.path.abspath(os.fsdecode(path))
            self._opened.setdefault(path, not flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL))

    def _note_files(self) -> None:
        scope = self._scope
        for path in (scope.canonical(path) for path, is_read in self._opened.items() if is_read):
            is_ignored = is_noise(path) or scope.ignores(path) or holds_secrets(path)
            if not is_ignored and os.path.isfile(path):
                with suppress(OSError):  # then the hook couldn't read it either
                    self.read.setdefault(f"file.{scope.subject(path)}", digest_file(path))
        self._opened.clear()


def _settings_in(argument: str, value: Any) -> object:
    """What a user can change in a hook's argument. A namespace counts only by its members."""
    if argument == "run_params":
        return {key: value[key] for key in ("env", "runtime_params")}
    if argument == "context":
        given = value._runtime_params
        loader = SimpleNamespace(env=value.env, runtime_params=given)
        return SimpleNamespace(env=value.env, _runtime_params=given, config_loader=loader)
    return value if argument in ("parameters", "conf_catalog") else None


def _configuration(loader: object, key: str) -> str:
    return "" if key in _UNCOUNTED_CONFIGURATION else f"conf.{key}"


def _replace(stack: ExitStack, owner: type, name: str, member: object) -> None:
    if name in vars(owner):
        stack.callback(setattr, owner, name, vars(owner)[name])
    else:
        stack.callback(delattr, owner, name)
    setattr(owner, name, member)


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def _packages(frame: FrameType | None) -> Iterator[str]:
    """Of the callers, up to the hook."""
    while frame and (package := _package(frame.f_globals.get("__name__"))) != "pluggy":
        yield package
        frame = frame.f_back


def _asker(frame: FrameType) -> FrameType | None:
    """None if Kedro asks for its own ends, as in making a catalog."""
    while (package := _package(frame.f_globals.get("__name__"))) == "kedro":
        if frame.f_code.co_name not in ("get", "load") or not frame.f_back:
            return None
        frame = frame.f_back
    return None if package in ("stepwell", *_REPORTERS) else frame
