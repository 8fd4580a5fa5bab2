"""This module proves that a reading of the clock serves only as a timer or as a log line's stamp.

It follows the reading through the source of the code that took it. A reading is harmless if each
of its uses is a difference from another reading, a comparison with one, or a log message:

    start = time.time()
    print(f"{datetime.now()}: took {time.time() - start}")

Whatever it can't follow counts as the date. Wrapping the value itself would see more, but a
subclass of `float` or `datetime` changes what libraries do with it.
"""

from __future__ import annotations

import ast
import linecache
import os
import re
import sys
from collections.abc import Iterator
from functools import cache
from itertools import islice
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from .recorder import has_flag, outside, recorder

# These are the fates of a value, from the best to the worst. One that is returned as a reading may
# still be a timer in the caller, and one that is returned in another form may be a stamp there.
_HARMLESS, _RETURNS_READING, _RETURNS_TEXT, _COUNTS = range(4)

_CLOCKS = frozenset({"time", "time_ns", "now", "utcnow", "today", "clock_gettime"})
# Differences of their results are still durations.
_CONVERSIONS = frozenset({"int", "float", "round", "timestamp", "replace", "fromtimestamp"})
# These make a value of their arguments, and keep nothing.
_FORMATTERS = _CONVERSIONS | {
    *("str", "repr", "format", "join", "dict", "dumps", "strftime", "ctime", "asctime"),
    *("localtime", "gmtime", "utcfromtimestamp", "timedelta", "divmod", "max", "min"),
}
_LOG = r"(.*[._])?(log(ger|ging|file)?|stderr)([._]\w+)*"
_LOGS = re.compile(
    rf"{_LOG}\.(trace|debug|info|success|warn(ing)?|error|exception|critical|log)"
    r"|warnings\.warn|.*\.set_(description|postfix)(_str)?|(.*\.)?log_metrics?",
    re.IGNORECASE,
)
_PRINTS = re.compile(r"(.*\.)?(p?print|echo)|(sys\.)?stdout\.write")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_PARTS = (ast.FormattedValue, ast.JoinedStr, ast.Tuple, ast.List, ast.Dict, ast.Starred)

# By its code and position, this has the fate of each call's value. An entry keeps its code alive.
_fates: dict[tuple[int, int, bool, bool], tuple[CodeType, int]] = {}


def is_timer_or_stamp(frame: FrameType | None) -> bool:
    """Tell whether the value of the call that this frame is making can't reach a result."""
    return _is_harmless(frame, False) or (_prints_to_log() and _is_harmless(frame, True))


def _is_harmless(frame: FrameType | None, prints_to_log: bool) -> bool:
    is_reading = True
    while frame is not None:
        key = id(frame.f_code), frame.f_lasti, is_reading, prints_to_log
        if key not in _fates:
            with recorder:  # The sources that it opens are no reads of the step's.
                _fates[key] = frame.f_code, _fate_in(frame, is_reading, prints_to_log)
        fate = _fates[key][1]
        if fate in (_HARMLESS, _COUNTS):
            return fate == _HARMLESS
        is_reading, frame = fate == _RETURNS_READING, outside(frame.f_back)
    return False


def _prints_to_log() -> bool:
    """Tell whether standard output goes where errors go. Otherwise it may be somebody's data."""
    try:
        return os.path.sameopenfile(sys.stdout.fileno(), 2)
    except (AttributeError, OSError, ValueError):
        return False


def _fate_in(frame: FrameType, is_reading: bool, prints_to_log: bool) -> int:
    source = _source(frame.f_code.co_filename)
    calls = source.calls_at(frame) if source else []
    if not (source and calls):
        return _COUNTS
    flows = (_Flow(source, frame.f_globals, call, prints_to_log) for call in calls)
    return max(flow.of(call, is_reading) for flow, call in zip(flows, calls, strict=True))


class _Source:
    """This is the syntax of one file, with a way up from each node."""

    def __init__(self, tree: ast.Module) -> None:
        self.tree = tree
        self.parents = {
            child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)
        }
        self.parameters: set[ast.arg] = set()  # Readings are passed to these.

    def calls_at(self, frame: FrameType) -> list[ast.Call]:
        """Find the call that a frame is making. Without columns, it may be any on its line."""
        calls = [node for node in self.parents if isinstance(node, ast.Call)]
        positions: Any = getattr(frame.f_code, "co_positions", list)()
        _, line, _, column = next(islice(positions, frame.f_lasti // 2, None), [None] * 4)
        if column is None:
            on_line = (each for each in calls if each.lineno == frame.f_lineno)
            return [each for each in on_line if _last_name(each.func) in _CLOCKS | _FORMATTERS]
        return [each for each in calls if (each.end_lineno, each.end_col_offset) == (line, column)]

    def around(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            yield (node := self.parents[node])

    def function_of(self, node: ast.AST) -> ast.AST:
        return next((each for each in self.around(node) if isinstance(each, _FUNCTIONS)), self.tree)

    def scope_of(self, variable: ast.AST) -> ast.AST:
        """Return the function that a name is local to. Anything else belongs to the file."""
        for function in self.around(variable) if isinstance(variable, ast.Name | ast.arg) else ():
            if isinstance(function, _FUNCTIONS):
                nodes, name = list(ast.walk(function)), _name_of(variable)
                shared = (e.names for e in nodes if isinstance(e, ast.Global | ast.Nonlocal))
                if any(name in names for names in shared):
                    break
                if any(_name_of(each) == name and not _is_load(each) for each in nodes):
                    return function
        return self.tree

    def namesakes(self, variable: ast.AST) -> list[Any]:
        """List the nodes that bind or use the same variable, in the order of the text."""
        name, scope = _name_of(variable), self.scope_of(variable)
        found = (each for each in ast.walk(scope) if name and _name_of(each) == name)
        return sorted((each for each in found if self.scope_of(each) is scope), key=_start)


@cache
def _source(file: str) -> _Source | None:
    try:
        return _Source(ast.parse("".join(linecache.getlines(file))))
    except (SyntaxError, ValueError, RecursionError):
        return None


class _Flow:
    """This follows the value of one call to all its uses.

    `is_reading` says that the value is still a point in time, so that a difference is a duration.
    """

    def __init__(
        self, source: _Source, namespace: dict[str, Any], origin: ast.Call, prints_to_log: bool
    ) -> None:
        self._source, self._namespace, self._origin = source, namespace, origin
        self._prints_to_log = prints_to_log
        self._seen: set[tuple[ast.AST, bool]] = set()

    def of(self, node: ast.AST, is_reading: bool) -> int:
        """Return the fate of the value that this expression has."""
        if (node, is_reading) in self._seen:
            return _HARMLESS
        self._seen.add((node, is_reading))
        parent = self._source.parents[node]
        if isinstance(parent, ast.stmt):
            return self._in_statement(node, parent, is_reading)
        if isinstance(parent, ast.BinOp | ast.Compare):
            return self._in_operation(node, parent, is_reading)
        if isinstance(parent, ast.Lambda):
            return self._returned(parent, is_reading)
        if isinstance(parent, ast.keyword):
            return self._in_call(parent, self._source.parents[parent], is_reading)
        if isinstance(parent, ast.Call) and node is not parent.func:
            return self._in_call(node, parent, is_reading)
        if isinstance(parent, ast.NamedExpr):
            return max(self._stored(parent.target, is_reading), self.of(parent, is_reading))
        if target := self._unpacked_to(node):
            return self._stored(target, is_reading)
        if isinstance(parent, ast.Attribute):
            return self.of(parent, is_reading and parent.attr in _CONVERSIONS)
        if isinstance(parent, ast.Call | ast.BoolOp | ast.IfExp | ast.UnaryOp):
            is_test = is_reading and node is getattr(parent, "test", None)
            return _HARMLESS if is_test else self.of(parent, is_reading)
        is_part = isinstance(parent, _PARTS) or node is getattr(parent, "value", None)
        return self.of(parent, False) if is_part else _COUNTS

    def _in_statement(self, node: ast.AST, statement: ast.stmt, is_reading: bool) -> int:
        if isinstance(statement, ast.Return):
            return self._returned(self._source.function_of(node), is_reading)
        if isinstance(statement, ast.Assign):
            return max(self._stored(target, is_reading) for target in statement.targets)
        if isinstance(statement, ast.AnnAssign | ast.AugAssign):
            return self._stored(statement.target, is_reading and type(statement) is ast.AnnAssign)
        # A reading is always true, so a test of it only asks whether there is one yet.
        is_test = is_reading and isinstance(statement, ast.If | ast.While | ast.Assert)
        return _HARMLESS if is_test or isinstance(statement, ast.Expr) else _COUNTS

    def _returned(self, function: ast.AST, is_reading: bool) -> int:
        """Only the function that took the reading has its caller on the stack."""
        if function is not self._source.function_of(self._origin):
            return _COUNTS
        return _RETURNS_READING if is_reading else _RETURNS_TEXT

    def _in_operation(
        self, node: ast.AST, operation: ast.BinOp | ast.Compare, is_reading: bool
    ) -> int:
        others = [e for e in ast.iter_child_nodes(operation) if isinstance(e, ast.expr)]
        others = [each for each in others if each is not node]
        if isinstance(operation, ast.Compare):
            is_relative = is_reading and all(
                _is_none(e, or_zero=True) or self._reads(e, set()) for e in others
            )
            return _HARMLESS if is_relative else self.of(operation, False)
        if is_reading and isinstance(operation.op, ast.Sub) and self._reads(others[0], set()):
            return _HARMLESS
        return self.of(operation, is_reading and not isinstance(operation.op, ast.Mod))

    def _in_call(self, argument: ast.AST, call: Any, is_reading: bool) -> int:
        if not isinstance(call, ast.Call):
            return _COUNTS
        callee = self._resolve(call.func)
        if self._is_log(call, callee):
            return _HARMLESS
        if found := self._parameter(argument, call, callee):
            source, namespace, parameter = found
            source.parameters.update([parameter] if is_reading else ())
            inner = _Flow(source, namespace, self._origin, self._prints_to_log)
            inner._seen = self._seen
            return inner._stored(parameter, is_reading)
        name = _last_name(call.func)
        return (
            self.of(call, is_reading and name in _CONVERSIONS) if name in _FORMATTERS else _COUNTS
        )

    def _is_log(self, call: ast.Call, callee: object) -> bool:
        name = ast.unparse(call.func)
        if _PRINTS.fullmatch(name):
            file = next((each.value for each in call.keywords if each.arg == "file"), None)
            is_default = file is None or ast.unparse(file) == "sys.stdout"
            return self._prints_to_log if is_default else self._is_log_file(file)
        if isinstance(call.func, ast.Attribute) and call.func.attr == "write":
            return self._is_log_file(call.func.value) or _is_quiet(self._resolve(call.func.value))
        return _is_quiet(callee) or bool(_LOGS.fullmatch(name))

    def _is_log_file(self, file: Any) -> bool:
        """Tell whether a file is called a log, or is opened by a name that ends in `.log`."""
        bindings = self._bindings_of(file) if _name_of(file) else []
        nodes = [
            file,
            *(self._source.parents[each] for each in bindings if type(each) is not ast.arg),
        ]
        texts = (getattr(each, "value", "") for node in nodes for each in ast.walk(node))
        is_named = re.fullmatch(_LOG, ast.unparse(file), re.IGNORECASE)
        return bool(is_named) or any(type(each) is str and each.endswith(".log") for each in texts)

    def _resolve(self, node: ast.expr) -> object:
        """Return the global, or the member of a module, that a name stands for."""
        if isinstance(node, ast.Name) and self._source.scope_of(node) is self._source.tree:
            return self._namespace.get(node.id)
        if (
            isinstance(node, ast.Attribute)
            and type(owner := self._resolve(node.value)) is ModuleType
        ):
            return vars(owner).get(node.attr)
        return None

    def _parameter(
        self, argument: ast.AST, call: ast.Call, callee: object
    ) -> tuple[_Source, dict[str, Any], ast.arg] | None:
        """Find the parameter that gets an argument: of a global function, or an own method."""
        source, namespace, name, skipped = self._source, self._namespace, _last_name(call.func), 1
        if type(callee) is FunctionType and (home := _source(callee.__code__.co_filename)):
            source, namespace, name, skipped = home, callee.__globals__, callee.__code__.co_name, 0
        elif ast.unparse(call.func) != f"self.{name}":
            return None
        found = [e for e in source.parents if isinstance(e, ast.FunctionDef) and e.name == name]
        if len(found) != 1 or found[0].decorator_list or ast.Starred in map(type, call.args):
            return None
        listed = [*found[0].args.posonlyargs, *found[0].args.args][skipped:]
        given: dict[ast.AST, ast.arg | None] = dict(zip(call.args, listed, strict=False))
        by_name = {each.arg: each for each in (*listed, *found[0].args.kwonlyargs)}
        given |= {each: by_name.get(each.arg or "") for each in call.keywords}
        return (source, namespace, parameter) if (parameter := given.get(argument)) else None

    def _unpacked_to(self, node: ast.AST) -> ast.expr | None:
        """Return the target of a member in `a, b = x, y`."""
        members = self._source.parents[node]
        match self._source.parents.get(members), members:
            case ast.Assign([ast.Tuple(targets)]), ast.Tuple(values) if len(targets) == len(values):
                return next(t for t, value in zip(targets, values, strict=True) if value is node)
        return None

    def _stored(self, target: ast.AST, is_reading: bool) -> int:
        """Return the worst fate among the uses of a variable, an attribute or a table's entry."""
        nodes = self._source.namesakes(target)
        uses = [each for each in nodes if _is_load(each) and self._may_see(each, target, nodes)]
        if self._source.scope_of(target) is self._source.tree and not (uses and nodes):
            return _COUNTS  # It is kept for somebody else.
        fates = [self.of(each, is_reading) for each in uses]
        is_kept = not isinstance(target, ast.Name | ast.arg) and not is_reading
        return _COUNTS if is_kept else max(fates, default=_HARMLESS)

    def _may_see(self, use: ast.AST, target: ast.AST, namesakes: list[Any]) -> bool:
        """Tell whether a use may get this value, unlike the last `t` in `t = now() - t; f(t)`."""
        source = self._source
        statement = next((e for e in source.around(target) if isinstance(e, ast.stmt)), None)
        if isinstance(target, ast.arg) or source.function_of(use) is not source.function_of(target):
            return True
        if not isinstance(target, ast.Name) or statement is None:
            return True
        if _start(use) < _end(statement):
            return any(isinstance(each, ast.For | ast.While) for each in source.around(target))
        # A later assignment in the same block always comes in between.
        later = (source.parents[each] for each in namesakes if not _is_load(each))
        return not any(
            isinstance(each, ast.Assign)
            and (source.parents[each], each.col_offset)
            == (source.parents[statement], statement.col_offset)
            and _start(statement) < _start(each)
            and _end(each) <= _start(use)
            for each in later
        )

    def _reads(self, node: ast.AST | None, seen: set[ast.AST]) -> bool:
        """Tell whether an expression gives a reading of the clock, perhaps shifted or converted."""
        if isinstance(node, ast.Call):
            name = _last_name(node.func)
            if name in _CLOCKS or ast.dump(node.func) == ast.dump(self._origin.func):
                return True
            inner = getattr(node.func, "value", None), *node.args[:1]
            return name in _CONVERSIONS and any(self._reads(each, seen) for each in inner)
        if isinstance(node, ast.BinOp):
            left, right = self._reads(node.left, {*seen}), self._reads(node.right, {*seen})
            return left != right
        if node is None or node in seen or not _name_of(node):
            return False
        seen.add(node)
        values = [self._value_of(each) for each in self._bindings_of(node)]
        values = [each for each in values if not _is_none(each, or_zero=True)]
        return bool(values) and all(
            each in self._source.parameters or self._reads(each, seen) for each in values
        )

    def _bindings_of(self, use: ast.AST) -> list[ast.AST]:
        """List what binds a variable. For a local, the nearest binding above the use speaks."""
        source = self._source
        bindings = [each for each in source.namesakes(use) if not _is_load(each)]
        above = [each for each in bindings if _end(source.parents[each]) <= _start(use)]
        is_local = source.scope_of(use) is source.function_of(use)
        is_set = above and not _is_none(self._value_of(above[-1]), or_zero=True)
        return above[-1:] if is_local and is_set and isinstance(use, ast.Name) else bindings

    def _value_of(self, target: ast.AST) -> ast.AST | None:
        parent = self._source.parents[target]
        if isinstance(target, ast.arg):
            return target
        if isinstance(parent, ast.Assign | ast.AnnAssign | ast.NamedExpr):
            return parent.value or ast.Constant(None)
        values = getattr(getattr(self._source.parents[parent], "value", None), "elts", ())
        return next((each for each in values if self._unpacked_to(each) is target), None)


def _is_quiet(value: object) -> bool:
    """Tell whether this is a function or a class of a library that only shows and logs."""
    is_named = type(value) is FunctionType or issubclass(type(value), type)
    return is_named and has_flag(str(value.__module__).partition(".")[0], "is_quiet")


def _name_of(node: ast.AST) -> str:
    """Name a variable. An attribute goes by its own name alone, and an entry by its table's."""
    if isinstance(node, ast.Subscript):
        key = ast.unparse(node.slice) if isinstance(node.slice, ast.Constant) else ""
        return (table := _name_of(node.value)) and f"{table}[{key}]"
    if isinstance(node, ast.Attribute):
        return f".{node.attr}"
    return node.id if isinstance(node, ast.Name) else node.arg if type(node) is ast.arg else ""


def _last_name(node: ast.AST) -> str:
    return _name_of(node).lstrip(".")


def _is_load(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Load)


def _is_none(node: ast.AST | None, or_zero: bool = False) -> bool:
    """Tell whether it is what a timer holds before its first reading."""
    return isinstance(node, ast.Constant) and (node.value is None or (or_zero and node.value == 0))


def _start(node: Any) -> tuple[int, int]:
    return node.lineno, node.col_offset


def _end(node: Any) -> tuple[int, int]:
    return getattr(node, "end_lineno", 0), getattr(node, "end_col_offset", 0)
