"""This module makes the values that task factories fill into a command."""

import importlib
import itertools
import random
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from msgspec import Struct

from stepwell.authoring.mapping import MAX_ITEMS
from stepwell.integrations.frontend.files import FileKey
from stepwell.integrations.frontend.quoting import CommandTemplate, parse_template
from stepwell.integrations.shipyard import schema
from stepwell.model.names import suggest

# Each has its method of `random.Random`, and that method's parameters.
_DISTRIBUTIONS = {
    "beta": ("betavariate", ("alpha", "beta")),
    "exponential": ("expovariate", ("lambda",)),
    "gamma": ("gammavariate", ("alpha", "beta")),
    "gauss": ("gauss", ("mu", "sigma")),
    "lognormal": ("lognormvariate", ("mu", "sigma")),
    "pareto": ("paretovariate", ("alpha",)),
    "triangular": ("triangular", ("low", "high", "mode")),
    "uniform": ("uniform", ("a", "b")),
    "weibull": ("weibullvariate", ("alpha", "beta")),
}
_BRACES = "The command is filled in as by str.format, so write literal braces twice: ${{NAME}}."

# An item has a text for each placeholder. A number at its end tells it from earlier, equal ones.
Item = list[str | int]


def checked_template(command: str, place: FileKey) -> CommandTemplate:
    try:
        return parse_template(command)
    except ValueError as error:
        raise place.mistake(f"the command can't be filled in: {error}", _BRACES) from None


def filled(
    template: CommandTemplate, place: FileKey, args: Sequence[object], names: Mapping[str, str]
) -> list[str]:
    """Give the text for each placeholder, or raise an error that points at the command."""
    try:
        return template.values(*args, **names)
    except KeyError as error:
        known = f"{suggest(error.args[0], names, 'placeholders')} " if names else ""
        raise place.mistake(f"{{{error.args[0]}}} isn't a placeholder", known + _BRACES) from None
    except IndexError:
        given = ", ".join(f"{{{name}}}" for name in names or range(len(args)))
        message = f"the command has a placeholder that the factory doesn't fill: it fills {given}"
        raise place.mistake(message, _BRACES) from None
    except (AttributeError, TypeError, ValueError) as error:
        raise place.mistake(f"the command can't be filled in: {error}", _BRACES) from None


def only_key(choices: Struct, place: FileKey, *others: str) -> str:
    """Return the one key that is given among the choices, leaving the `others` aside."""
    names = [name for name in choices.__struct_fields__ if name not in others]
    given = [name for name in names if getattr(choices, name) is not None]
    if len(given) != 1:
        message = f"'{place.name}' has {' and '.join(given) or 'nothing to make tasks from'}"
        raise place.mistake(message, f"Give exactly one of: {', '.join(names)}.")
    return given[0]


def items_of(factory: schema.TaskFactory, template: CommandTemplate, task: FileKey) -> list[Item]:
    """List the items of any factory but `file`, whose tasks aren't known until the run."""
    place, command = task / "task_factory", task / "command"
    rows: Iterable[Sequence[object]]
    if factory.parametric_sweep:
        rows = _sweep(factory.parametric_sweep, place / "parametric_sweep")
    elif factory.random:
        rows = _random(factory.random, place / "random")
    elif factory.custom:
        rows = _custom(factory.custom, place / "custom")
    else:
        rows = itertools.repeat((), factory.repeat or 0)
    rows = list(itertools.islice(rows, MAX_ITEMS + 1))
    if len(rows) > MAX_ITEMS:
        raise place.mistake(f"a factory makes at most {MAX_ITEMS:,} tasks", "Make fewer.")
    items: list[Item] = []
    copies: Counter[tuple[str, ...]] = Counter()
    for row in rows:
        values = tuple(filled(template, command, row, {}))
        copies[values] += 1
        items.append([*values, copies[values]] if copies[values] > 1 else [*values])
    return items


def _range(limits: schema.NumberRange, place: FileKey) -> range:
    if not limits.step:
        raise (place / "step").mistake("'step' can't be 0", "Give 1 to take every number.")
    return range(limits.start, limits.stop, limits.step)


def _sweep(sweep: schema.ParametricSweep, place: FileKey) -> Iterable[Sequence[object]]:
    only_key(sweep, place)
    if sweep.product is not None:
        ranges = (_range(each, place / "product" / n) for n, each in enumerate(sweep.product))
        return itertools.product(*(each[: MAX_ITEMS + 1] for each in ranges))
    if sweep.product_iterables is not None:
        return itertools.product(*sweep.product_iterables)
    if sweep.permutations:
        return itertools.permutations(sweep.permutations.iterable, sweep.permutations.length)
    if wanted := sweep.combinations:
        if wanted.replacement:
            return itertools.combinations_with_replacement(wanted.iterable, wanted.length)
        return itertools.combinations(wanted.iterable, wanted.length)
    return zip(*sweep.zip or (), strict=False)


def _random(wanted: schema.RandomFactory, place: FileKey) -> Iterator[Sequence[object]]:
    kind = only_key(wanted, place, "generate", "seed")
    generator = random.Random(wanted.seed)
    draw: Callable[..., object] = generator.randrange
    parameters: Sequence[object]
    if wanted.integer:
        parameters = wanted.integer.start, wanted.integer.stop, wanted.integer.step
    else:
        method, parameters = _distribution(wanted.distribution or {}, place / kind)
        draw = getattr(generator, method)
    try:
        for _ in range(wanted.generate):
            yield (draw(*parameters),)
    except (ValueError, ArithmeticError) as error:
        message = f"no number can be drawn: {error}"
        raise (place / kind).mistake(message, "Correct the parameters.") from None


def _distribution(
    given: dict[str, dict[str, float]], place: FileKey
) -> tuple[str, list[float | None]]:
    if len(given) != 1 or (name := next(iter(given))) not in _DISTRIBUTIONS:
        hint = suggest(next(iter(given), ""), _DISTRIBUTIONS, "distributions")
        raise place.mistake("'distribution' must name exactly one that is known", hint)
    method, parameters = _DISTRIBUTIONS[name]
    if not {*parameters} - {"mode"} <= given[name].keys() <= {*parameters}:
        raise (place / name).mistake(f"'{name}' takes {', '.join(parameters)}", "Give just those.")
    return method, [given[name].get(parameter) for parameter in parameters]


def _custom(custom: schema.CustomFactory, place: FileKey) -> Iterator[Sequence[object]]:
    try:
        module: Any = importlib.import_module(custom.module, custom.package)
    except (ModuleNotFoundError, TypeError) as error:
        name = getattr(error, "name", "") or ""
        if name and not re.search(rf"\b{re.escape(name)}\b", f"{custom.package} {custom.module}"):
            raise  # The module's own import has failed, and its line tells more.
        hint = "Put it beside the job file, or install it. A relative name needs `package`."
        raise (place / "module").mistake(f"there is no module '{custom.module}'", hint) from None
    if not callable(getattr(module, "generate", None)):
        hint = "Define it, and have it yield each task's values."
        raise (place / "module").mistake(f"'{custom.module}' has no function `generate`", hint)
    for row in module.generate(*custom.input_args, **custom.input_kwargs):
        if not isinstance(row, Iterable):
            hint = "Yield a tuple of values for each task, as in `yield (n,)`."
            raise (place / "module").mistake(f"`generate` yielded {row!r}", hint)
        yield tuple(row)
