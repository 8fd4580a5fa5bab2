"""The code part of keys, worked out once for each function."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

from stepwell.authoring.actions import DeclaredCode, action_of
from stepwell.fingerprint.code.reader import CodePrint, CodeReader
from stepwell.fingerprint.files import digest_bytes
from stepwell.fingerprint.state.states import FOLDER_PART, State, States, check_losses, spared_by
from stepwell.model import serial
from stepwell.model.graph import Callee
from stepwell.model.records import CodeDescription
from stepwell.model.secrecy import redact, secret_values
from stepwell.store.trees import digest_of

Name = tuple[str, str]
_ANY = Callee()  # a call in the state that the driver has


class Code:
    """All the project code that a task can reach, from its function and from its arguments."""

    def __init__(self, prints: Sequence[CodePrint]) -> None:
        self._prints = prints
        digests: dict[str, set[str]] = {}
        for each in prints:
            for name, digest in each.parts.items():
                digests.setdefault(name, set()).add(digest)
        self.parts = {
            name: min(found) if len(found) == 1 else digest_of(sorted(found))
            for name, found in sorted(digests.items())
        }
        self.digest = digest_of(self.parts)
        self.modules = {module for each in prints for module in each.modules}
        self.covered = {module for each in prints for module in each.covered}
        self.uncheckable = {unsure for each in prints for unsure in each.uncheckable}
        self.mentioned = [text for each in prints for text in each.mentioned]
        self.descriptors = {number for each in prints for number in each.descriptors}

    @cached_property
    def description(self) -> bytes:
        secrets = secret_values()
        sources = {
            name: redact(source, secrets)
            for each in self._prints
            for name, source in each.sources.items()
        }
        return serial.dumps(CodeDescription(self.parts, sources))

    @cached_property
    def description_digest(self) -> str:
        return digest_bytes(self.description)


def _bare_print(parts: dict[str, str], sources: dict[str, str]) -> CodePrint:
    return CodePrint(parts, sources, frozenset(), frozenset(), (), (), frozenset())


def _declared_print(code: DeclaredCode, conceal: Callable[[str], str]) -> CodePrint:
    part = f"code:{code.name}"
    variables = {f"env:{name}": conceal(text) for name, text in code.variables.items()}
    return _bare_print({part: digest_of(code.text), **variables}, {part: code.source + "\n"})


class CodeBook:
    """Safe to share between threads. `anonymous` has the lambdas and local classes in arguments."""

    def __init__(
        self,
        reader: CodeReader,
        anonymous: Mapping[Name, list[object]],
        states: States,
        conceal: Callable[[str], str],
    ) -> None:
        self._reader = reader
        self._conceal = conceal
        self._states = states
        self._anonymous = anonymous
        self._functions: dict[Hashable, tuple[object, CodePrint]] = {}
        self._settings: dict[Hashable, dict[str, str]] = {}
        self._codes: dict[Hashable, Code] = {}
        self._modules: dict[Hashable, Code] = {}
        self._lock = states.lock

    def of_function(self, function: Callable[..., Any], callee: Callee = _ANY) -> CodePrint:
        with self._lock:
            if (key := (id(function), self._objects_of(callee))) not in self._functions:
                if declared := action_of(function).code:
                    found = _declared_print(declared, self._conceal)
                else:
                    with self._reading(callee):
                        found = self._reader.fingerprint(function)
                self._functions[key] = function, found
            return self._functions[key][1]

    def of_settings(self, function: Callable[..., Any], callee: Callee) -> dict[str, str]:
        """The parts for what the body has set in the process: its folder, options and patches."""
        with self._lock:
            if (key := (callee.state, callee.changes)) not in self._settings:
                with self._reading(callee) as state:
                    parts, values = self._states.parts(state.settings, self._conceal)
                    digests = {name: self._reader.digest(name, v) for name, v in values.items()}
                self._settings[key] = parts | digests
            found = self._settings[key]
        if not action_of(function).is_python:
            return {n: v for n, v in found.items() if n == FOLDER_PART or n.startswith("env:")}
        return found

    def of_task(
        self, function: Callable[..., Any], definitions: tuple[Name, ...], callee: Callee = _ANY
    ) -> Code:
        with self._lock:
            key = id(function), definitions, callee.state, callee.changes
            if key not in self._codes:
                own = self.of_function(function, callee)
                settings = _bare_print(self.of_settings(function, callee), {})
                with self._reading(callee) as state:
                    code = Code([own, *self._of_definitions(definitions), settings])
                    check_losses(state, function, code.parts)
                self._codes[key] = code
            return self._codes[key]

    def of_module(self, name: str, callee: Callee = _ANY) -> Code:
        """A module that was imported by name, or `module:name` for what a pickle referred to."""
        with self._lock:
            if (key := (name, self._objects_of(callee))) not in self._modules:
                module, _, definition = name.partition(":")
                with self._reading(callee):
                    found = (
                        self._reader.fingerprint_named([(module, definition)])
                        if definition
                        else self._reader.fingerprint_module(name)
                    )
                self._modules[key] = Code([found])
            return self._modules[key]

    def _objects_of(self, callee: Callee) -> Hashable:
        """It is equal for the calls that see the same objects."""
        return None if self._states.is_final(callee) else (callee.state, callee.changes)

    @contextmanager
    def _reading(self, callee: Callee) -> Iterator[State]:
        with self._states.entered(callee) as state, ExitStack() as stack:
            if not self._states.is_final(callee):
                stack.enter_context(self._reader.altered(spared_by(state)))
            yield state

    def _of_definitions(self, definitions: Sequence[Name]) -> list[CodePrint]:
        live = [each for name in definitions for each in self._anonymous.get(name, ())]
        named = [
            (module, qualname.partition("#")[0])
            for module, qualname in definitions
            if (module, qualname) not in self._anonymous
        ]
        prints = [self._reader.fingerprint(*live)] if live else []
        return [*prints, self._reader.fingerprint_named(named)] if named else prints
