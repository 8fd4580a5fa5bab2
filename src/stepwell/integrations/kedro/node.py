"""One node as a step: what it consists of, and how it runs."""

import os
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from stepwell.fingerprint.code.composite import Composite, Ingredient
from stepwell.integrations.kedro import credentials
from stepwell.integrations.kedro.choice import Choice
from stepwell.integrations.kedro.entries import is_parameter
from stepwell.integrations.kedro.handover import Handover
from stepwell.integrations.kedro.project import KedroProject
from stepwell.model import serial
from stepwell.model.errors import StepwellError

_SETTING = "catalog:"


def datasets_of(node: Any) -> list[str]:
    names = dict.fromkeys([*node.inputs, *node.outputs, *node.confirms])
    return [name for name in names if not is_parameter(name)]


def import_classes(project: KedroProject, node: Any) -> None:
    """Those of its datasets, while what imports read is still being watched."""
    for name in datasets_of(node):
        project.entry(name)


def settings_of(project: KedroProject, node: Any) -> dict[str, object]:
    """Its catalog entries as arguments, so that a reason can say what changed, and to what."""
    return {
        f"{_SETTING}{name}.{key}": value
        for name in datasets_of(node)
        for key, value in project.entry(name).settings.items()
    }


class NodeStep(Composite):
    """Its arguments are named after the node's inputs, and its result after the outputs."""

    def __init__(self, project: KedroProject, node: Any) -> None:
        self._project = project
        self._node = node

    def __reduce__(self) -> tuple[Any, ...]:
        return _in_another_process, (serial.dumps(self._project.choice), self._node.name)

    def function(self) -> Callable[..., Any]:
        found: Callable[..., Any] = self._node.func
        return found

    def set_up(self) -> list[Callable[..., Any]]:
        return self._project.hooks.before_the_nodes()

    def ingredients(self) -> Iterator[Ingredient]:
        project, node, reach = self._project, self._node, self._project.hooks.reach
        catalog = project.catalog
        kinds = [type(node), *(k for k in type(catalog).__mro__ if "load" in vars(k))]
        if type(catalog).__module__ != "abc":  # Kedro makes its default one on the spot
            kinds.append(type(catalog))
        wiring = node._inputs, node._outputs, node.confirms
        yield Ingredient("kedro", "node", (kinds, wiring, reach.name and node.name))
        yield from reach.ingredients
        if reach.tags:
            yield Ingredient("kedro", "node.tags", sorted(node.tags))
        if project.library_settings:
            yield Ingredient("kedro", "library_options", project.library_settings)
        for name, value in project.other_configuration.items():
            yield Ingredient("kedro", f"conf.{name}", value, secret=True)
        for name, value in project.start_up.read.items():
            yield Ingredient("kedro", f"start_up.{name}", value, secret=True)
        if reach.catalog:
            yield Ingredient("kedro", "catalog", project.whole_catalog, secret=True)
        for name in datasets_of(node):
            entry = project.entry(name)
            yield Ingredient("kedro", f"catalog.{name}.type", (entry.classes, entry.libraries))
            for key, value in entry.private.items():
                yield Ingredient("kedro", f"catalog.{name}.{key}", value, entry.has_secret)
            if reach.metadata and entry.metadata:
                yield Ingredient("kedro", f"catalog.{name}.metadata", entry.metadata)

    def __call__(self, /, **arguments: Any) -> dict[str, object]:
        from kedro.io import DatasetError
        from kedro.runner.task import Task

        project, node = self._project, self._node
        self._check_settings(arguments)
        os.chdir(project.path)
        handover = Handover(project, node)
        try:
            handover.receive({name: arguments[name] for name in node.inputs if name in arguments})
            Task(node, project.catalog, False, project.hook_manager, project.run_id).execute()
        except DatasetError as error:
            entries = map(project.entry, datasets_of(node))
            for name in filter(None, (each.lacking_credentials for each in entries)):
                error.add_note(
                    f"Credentials files aren't shipped, and this job lacks '{name}'. "
                    f"Give its target the variable {credentials.VARIABLE}."
                )
            raise
        return handover.results()

    def _check_settings(self, arguments: dict[str, Any]) -> None:
        """The key has the driver's entries, so no others may be used."""
        given = {name: each for name, each in arguments.items() if name.startswith(_SETTING)}
        found = settings_of(self._project, self._node)
        for name in sorted({*given, *found}):
            if given.get(name) != found.get(name):
                raise StepwellError(
                    f"{name} is {found.get(name)!r} on this target, "
                    f"and {given.get(name)!r} where the run began",
                    "If it comes from a file that git ignores, ship that: add a line such as "
                    "`!conf/local/catalog.yml` to .stepwellignore.",
                )


def _in_another_process(choice: bytes, name: str) -> NodeStep:
    project = _reopened(choice)
    node = next(node for node in project.pipeline.nodes if node.name == name)
    import_classes(project, node)
    return NodeStep(project, node)


@cache
def _reopened(choice: bytes) -> KedroProject:
    project = KedroProject(serial.loads(choice, Choice), again=True)
    project.begin()  # nodes and their hooks may rely on what it sets up
    return project
