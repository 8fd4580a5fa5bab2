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
import os
import re
import sys
from collections.abc import Iterator
from itertools import islice
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from .bindings import Source, is_load, name_of, source_of, text_of
from .recorder import has_flag, outside, recorder

# These are the fates of a value, from the best to the worst. One that is returned as a reading may
# still be a timer in the caller, and one that is returned in another form may be a stamp there.
_HARMLESS, _RETURNS_READING, _RETURNS_TEXT, _COUNTS = range(4)

_CLOCKS = frozenset({"time", "time_ns", "now", "utcnow", "today", "clock_gettime"})
# These have no date, so a difference of one of them and one of the others is no duration.
TIMERS = frozenset(
    name + unit
    for name in ("monotonic", "perf_counter", "process_time", "thread_time")
    for unit in ("", "_ns")
)
# Differences of their results are still durations.
_CONVERSIONS = frozenset({"int", "float", "round", "timestamp", "fromtimestamp"})
# These make a value of their arguments, and keep nothing.
_FORMATTERS = _CONVERSIONS | {
    *("str", "repr", "format", "join", "dict", "dumps", "strftime", "ctime", "asctime"),
    *("localtime", "gmtime", "utcfromtimestamp", "timedelta", "divmod", "max", "min"),
}
_TABLES = frozenset({"dict", "list", "defaultdict", "deque", "OrderedDict"})
_LOGGER = r"(.*[._])?log(ger|ging)?([._]\w+)*"
_LOGS = re.compile(
    rf"{_LOGGER}\.(trace|debug|info|success|warn(ing)?|error|exception|critical|log)"
    r"|warnings\.warn|.*\.set_(description|postfix)(_str)?|(.*\.)?log_metrics?",
    re.IGNORECASE,
)
_ASKS = r"download|get|list|load|search|use_"
_LOG_FILE = re.compile(r"(?<![a-z])(logs?|log(file|ger|ging|path)|stderr)(?![a-z])", re.IGNORECASE)
_PRINTS = re.compile(r"(.*\.)?(p?print|echo)|(sys\.)?stdout\.write")
# Such code reads the attributes of its own object without naming them.
_READS_ATTRIBUTES = r"vars\(self\)|\bself\.__dict__"
_PARTS = (ast.FormattedValue, ast.JoinedStr, ast.Tuple, ast.List, ast.Dict, ast.Starred)

# By its code and position, this has the fate of each call's value. An entry keeps its code alive.
_fates: dict[tuple[int, int, bool, bool], tuple[CodeType, int]] = {}


def is_timer_or_stamp(frame: FrameType) -> bool:
    """Tell whether the value of the call that this frame is making can't reach a result."""
    try:
        return _is_harmless(frame, False) or (_prints_to_log() and _is_harmless(frame, True))
    except Exception:  # A source doesn't parse, or the step has a standard output of its own.
        return False


def is_always_timer(frame: FrameType) -> bool:
    """Tell whether a call has been found harmless whoever calls its function."""
    return _fates.get((id(frame.f_code), frame.f_lasti, True, False), (0, _COUNTS))[1] == _HARMLESS


def _is_harmless(frame: FrameType | None, prints_to_log: bool) -> bool:
    is_reading = True
    while frame is not None:
        key = id(frame.f_code), frame.f_lasti, is_reading, prints_to_log
        if key not in _fates:
            _fates[key] = frame.f_code, _COUNTS
            with recorder:  # The sources that it opens are no reads of the step's.
                _fates[key] = frame.f_code, _fate_in(frame, is_reading, prints_to_log)
        fate = _fates[key][1]
        if fate in (_HARMLESS, _COUNTS):
            return fate == _HARMLESS
        is_reading, frame = fate == _RETURNS_READING, outside(frame.f_back)
    return False


def _prints_to_log() -> bool:
    """Tell whether standard output goes to the log. Otherwise it may be somebody's data."""
    return os.fstat(sys.stdout.fileno()).st_ino == (recorder.log or os.fstat(2).st_ino)


def _fate_in(frame: FrameType, is_reading: bool, prints_to_log: bool) -> int:
    source = source_of(frame.f_code.co_filename)
    fates = (
        _Flow(source, frame.f_globals, call, prints_to_log, set()).of(call, is_reading)
        for call in _calls_at(source, frame)
    )
    return max(fates, default=_COUNTS)


def _calls_at(source: Source, frame: FrameType) -> list[ast.Call]:
    """Find the call that a frame is making. Without columns, it may be any on its line."""
    calls = [node for node in source.parents if isinstance(node, ast.Call)]
    positions: Any = getattr(frame.f_code, "co_positions", list)()
    _, line, _, column = next(islice(positions, frame.f_lasti // 2, None), [None] * 4)
    if column is None:
        on_line = (each for each in calls if each.lineno == frame.f_lineno)
        return [each for each in on_line if _last_name(each.func) in _CLOCKS | _FORMATTERS]
    return [each for each in calls if (each.end_lineno, each.end_col_offset) == (line, column)]


class _Flow:
    """This follows the value of one call to all its uses in one file.

    `is_reading` says that the value is still a point in time, so that a difference is a duration.
    """

    def __init__(
        self,
        source: Source,
        namespace: dict[str, Any],
        origin: ast.Call,
        prints_to_log: bool,
        seen: set[tuple[ast.AST, bool]],
    ) -> None:
        self._source, self._namespace, self._origin = source, namespace, origin
        self._prints_to_log, self._seen = prints_to_log, seen

    def _in(self, file: str, namespace: dict[str, Any]) -> _Flow:
        return _Flow(source_of(file), namespace, self._origin, self._prints_to_log, self._seen)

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
        if isinstance(parent, ast.keyword):
            return self._in_call(parent, self._source.parents[parent], is_reading)
        if isinstance(parent, ast.Call) and node is not parent.func:
            return self._in_call(node, parent, is_reading)
        if isinstance(parent, ast.Lambda):
            return self._returned(parent, is_reading)
        if isinstance(parent, ast.NamedExpr):
            return max(self._stored(parent.target, is_reading), self.of(parent, is_reading))
        if target := self._source.unpacked_to(node):
            return self._stored(target, is_reading)
        return self._in_expression(node, parent, is_reading)

    def _in_expression(self, node: ast.AST, parent: ast.AST, is_reading: bool) -> int:
        above = self._source.parents[parent]
        if isinstance(parent, ast.Attribute):
            return self.of(parent, is_reading and _converts(above))
        if isinstance(parent, ast.Call | ast.BoolOp | ast.IfExp | ast.UnaryOp):
            is_test = is_reading and node is getattr(parent, "test", None)
            return _HARMLESS if is_test else self.of(parent, is_reading)
        if isinstance(parent, ast.List) and isinstance(above, ast.Assign):
            return max(self._entered(target, None, is_reading) for target in above.targets)
        is_part = isinstance(parent, ast.Subscript) and node is parent.value
        return self.of(parent, False) if is_part or isinstance(parent, _PARTS) else _COUNTS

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

    def _in_operation(self, node: ast.AST, operation: Any, is_reading: bool) -> int:
        operands = (each for each in ast.iter_child_nodes(operation) if isinstance(each, ast.expr))
        others = [each for each in operands if each is not node]
        if isinstance(operation, ast.Compare):
            is_relative = is_reading and all(_is_unset(e) or self._reads(e) for e in others)
            return _HARMLESS if is_relative else self.of(operation, False)
        if is_reading and isinstance(operation.op, ast.Sub) and self._reads(others[0]):
            return _HARMLESS
        return self.of(operation, is_reading and not _rounds(operation))

    def _in_call(self, argument: ast.AST, call: Any, is_reading: bool) -> int:
        if not isinstance(call, ast.Call):
            return _COUNTS
        name, callee = _last_name(call.func), self._resolve(call.func)
        # A tracker gives its config back.
        if self._is_log(call, callee) and getattr(argument, "arg", "") != "config":
            # So may any other call, such as a search or a progress bar around a list.
            is_given_back = not isinstance(argument, ast.keyword) or re.match(_ASKS, name)
            return self.of(call, False) if is_given_back and _is_quiet(callee) else _HARMLESS
        if name == "append" and isinstance(call.func, ast.Attribute):
            return self._entered(call.func.value, None, is_reading)
        is_own = type(callee) is FunctionType and recorder.is_project(callee.__code__.co_filename)
        if name in _FORMATTERS and not is_own:
            return self.of(call, is_reading and _converts(call))
        inner, parameters = self._callee(call, callee)
        if argument in parameters:
            return inner._stored(parameters[argument], is_reading)
        return _COUNTS

    def _is_log(self, call: ast.Call, callee: object) -> bool:
        name = ast.unparse(call.func)
        if _PRINTS.fullmatch(name):
            file = next((each.value for each in call.keywords if each.arg == "file"), None)
            if file is not None and ast.unparse(file) != "sys.stdout":
                return self._is_log_file(file)
            return self._prints_to_log
        if isinstance(call.func, ast.Attribute) and call.func.attr == "write":
            return self._is_log_file(call.func.value) or _is_quiet(self._resolve(call.func.value))
        return _is_quiet(callee) or bool(_LOGS.fullmatch(name))

    def _is_log_file(self, file: ast.AST) -> bool:
        """Tell whether a file, or the path by which it is opened, is called a log."""
        values = map(self._source.value_of, self._source.bindings(file) if name_of(file) else ())
        return any(_LOG_FILE.search(ast.unparse(each)) for each in (file, *values) if each)

    def _resolve(self, node: ast.expr) -> object:
        """Return the global, or the member of a module, that a name stands for."""
        if isinstance(node, ast.Name) and self._source.scope_of(node) is self._source.tree:
            return self._namespace.get(node.id)
        owner = self._resolve(node.value) if isinstance(node, ast.Attribute) else None
        return vars(owner).get(_last_name(node)) if type(owner) is ModuleType else None

    def _callee(self, call: ast.Call, callee: object) -> tuple[_Flow, dict[ast.AST, ast.arg]]:
        """Find the parameter for each argument, if it calls something global or an own method."""
        inner, name, skipped, line = self, _last_name(call.func), 1, None
        if type(callee) is type and vars(callee).get("__new__") is None:
            callee = vars(callee).get("__init__")
        elif type(callee) is FunctionType:
            skipped = 0
        if type(callee) is FunctionType:
            code = callee.__code__
            inner = self._in(code.co_filename, callee.__globals__)
            name, line = code.co_name, code.co_firstlineno
        elif ast.unparse(call.func) != f"self.{name}":
            return self, {}
        nodes = inner._source.parents
        found = [each for each in nodes if isinstance(each, ast.FunctionDef) and each.name == name]
        found = [each for each in found if line in (None, each.lineno)]
        if len(found) != 1 or found[0].decorator_list or ast.Starred in map(type, call.args):
            return self, {}
        listed = [*found[0].args.posonlyargs, *found[0].args.args][skipped:]
        by_name = {each.arg: each for each in (*listed, *found[0].args.kwonlyargs)}
        given: dict[ast.AST, ast.arg] = dict(zip(call.args, listed, strict=False))
        return inner, given | {e: by_name[e.arg] for e in call.keywords if e.arg in by_name}

    def _stored(self, target: ast.AST, is_reading: bool) -> int:
        """Return the worst fate among the uses of a variable or of a table's entry."""
        if isinstance(target, ast.Subscript):
            return self._entered(target.value, target.slice, is_reading)
        uses = self._uses(target)
        if uses is None or not (is_reading or isinstance(target, ast.Name | ast.arg)):
            return _COUNTS
        return max((flow.of(use, is_reading) for flow, use in uses), default=_HARMLESS)

    def _entered(self, table: ast.AST, key: ast.AST | None, is_reading: bool) -> int:
        """Return the worst fate of an entry, which goes wherever its whole table goes."""
        bindings = self._source.bindings(table) if name_of(table) else []
        uses = self._uses(table, anywhere=True)
        if uses is None or not bindings or not all(map(self._makes_table, bindings)):
            return _COUNTS
        fates = [_HARMLESS]
        for flow, use in uses:
            parent = flow._source.parents[use]
            method = parent.attr if isinstance(parent, ast.Attribute) else ""
            if isinstance(parent, ast.Subscript) and use is parent.value:
                if is_load(parent) and _may_match(key, parent.slice):
                    fates.append(flow.of(parent, is_reading))
            elif method in ("get", "pop", "popleft"):
                fates.append(flow.of(flow._source.parents[parent], is_reading))
            elif method not in ("append", "clear") and not _only_counts(parent):
                fates.append(flow.of(use, False))
        return max(fates)

    def _makes_table(self, binding: ast.AST) -> bool:
        value = self._source.value_of(binding)
        is_made = isinstance(value, ast.Call) and _last_name(value.func) in _TABLES
        return is_made or isinstance(value, ast.Dict | ast.List)

    def _uses(self, variable: ast.AST, anywhere: bool = False) -> list[tuple[_Flow, Any]] | None:
        """List the uses of what a binding has stored, or return None if some may be unseen."""
        source, name = self._source, name_of(variable)
        scope = source.scope_of(variable)
        loads = [each for each in source.namesakes(variable) if is_load(each)]
        found = [(self, e) for e in loads if anywhere or variable in source.bindings(e)]
        if scope is not source.tree:
            return None if _reads_locals(scope, name) else found
        if isinstance(source.parents[source.statement_of(variable)], ast.ClassDef) or any(
            isinstance(source.parents[source.statement_of(each)], ast.ClassDef)
            for each in source.named(name.lstrip("."))
            if not is_load(each) and type(each) is ast.Name
        ):
            return None  # It is a field, which libraries read without naming it.
        classes = (each for each in source.around(variable) if isinstance(each, ast.ClassDef))
        if name.startswith(".") and any(
            re.search(_READS_ATTRIBUTES, ast.unparse(e)) for e in classes
        ):
            return None
        for file, namespace in _project_files():
            if namespace is not self._namespace and name.lstrip(".") in text_of(file):
                found += self._in(file, namespace)._uses_from_outside(name)
        found = [(flow, use) for flow, use in found if not flow._is_called(use)]
        return found or None  # If nothing uses it here, it is kept for somebody else.

    def _uses_from_outside(self, name: str) -> list[tuple[_Flow, Any]]:
        """List this file's uses of another file's attribute or global, unless it has its own."""
        nodes = [*self._source.named("." + name.lstrip(".")), *self._source.named(name)]
        has_own = not all(map(is_load, nodes))
        loads = (each for each in dict.fromkeys(nodes) if is_load(each))
        own = ("self" + name, name) if has_own else ()
        return [(self, each) for each in loads if ast.unparse(each) not in own]

    def _is_called(self, use: ast.AST) -> bool:
        return use is getattr(self._source.parents[use], "func", None)

    def _reads(self, node: ast.AST | None, seen: frozenset[ast.AST] = frozenset()) -> bool:
        """Tell whether an expression gives a reading of the clock, perhaps shifted or converted."""
        if node is None or node in seen:
            return node is not None
        seen |= {node}
        if isinstance(node, ast.arg):
            return self._is_given_readings(node, seen)
        if isinstance(node, ast.Call):
            clocks = TIMERS if _last_name(self._origin.func) in TIMERS else _CLOCKS
            if _last_name(node.func) in clocks or ast.dump(node) == ast.dump(self._origin):
                return True
            receiver = getattr(node.func, "value", None)
            if receiver and _last_name(node.func) in ("get", "pop", "popleft"):
                return self._all_read(list(self._entries(receiver, None)), seen)
            return _converts(node) and any(self._reads(e, seen) for e in (receiver, *node.args[:1]))
        if isinstance(node, ast.BinOp):
            return not _rounds(node) and self._reads(node.left, seen) != self._reads(
                node.right, seen
            )
        if isinstance(node, ast.Subscript):
            return self._all_read(list(self._entries(node.value, node.slice)), seen)
        bindings = self._source.bindings(node) if is_load(node) else []
        return self._all_read(list(map(self._source.value_of, bindings)), seen)

    def _is_given_readings(self, parameter: ast.arg, seen: frozenset[ast.AST]) -> bool:
        """Tell whether every call that the project makes gives a parameter a reading."""
        function: Any = self._source.function_of(parameter)
        holder, name = self._source.parents[function], getattr(function, "name", "")
        name = holder.name if name == "__init__" and isinstance(holder, ast.ClassDef) else name
        listed = [*function.args.posonlyargs, *function.args.args][type(holder) is ast.ClassDef :]
        others = (pair for pair in _project_files() if pair[1] is not self._namespace)
        given = []
        for flow in (self, *(self._in(*pair) for pair in others if name in text_of(pair[0]))):
            for use in filter(
                is_load, [*flow._source.named(name), *flow._source.named(f".{name}")]
            ):
                call = flow._source.parents[use]
                if flow._source.scope_of(use) is not flow._source.tree:
                    continue  # It is some function's own variable.
                if not flow._is_called(use):
                    return False
                values = dict(zip((each.arg for each in listed), call.args, strict=False))
                values |= {each.arg: each.value for each in call.keywords}
                given.append(flow._reads(values.get(parameter.arg), seen))
        return bool(given) and all(given)

    def _all_read(self, values: list[Any], seen: frozenset[ast.AST]) -> bool:
        values = [each for each in values if not _is_unset(each)]
        return bool(values) and all(self._reads(each, seen) for each in values)

    def _entries(self, table: ast.AST, key: ast.AST | None) -> Iterator[ast.AST | None]:
        """Yield what this file puts into a table. None stands for anything at all."""
        source = self._source
        for each in source.namesakes(table):
            parent = source.parents[each]
            if not is_load(each):
                value = source.value_of(each)
                yield from getattr(value, "elts", ()) if self._makes_table(each) else [None]
                pairs = (
                    zip(value.keys, value.values, strict=True) if type(value) is ast.Dict else ()
                )
                yield from (entry for name, entry in pairs if _may_match(key, name))
            elif isinstance(parent, ast.Subscript) and not is_load(parent):
                yield from [source.value_of(parent)] if _may_match(key, parent.slice) else ()
            elif name_of(parent) == ".append":
                yield from getattr(source.parents[parent], "args", ())
            elif name_of(parent) in (".update", ".extend", ".setdefault", ".insert"):
                yield None


def _project_files() -> Iterator[tuple[str, dict[str, Any]]]:
    for module in list(sys.modules.values()):
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        if type(file) is str and file.endswith(".py") and recorder.is_project(file):
            yield file, vars(module)


def _reads_locals(function: ast.AST, name: str) -> bool:
    """Tell whether a function may read a local unnamed, as a query with `@name` does."""
    for node in ast.walk(function):
        text = node.value if isinstance(node, ast.Constant) else None
        is_spelled = type(text) is str and re.search(rf"[@{{$:]{name}\b", text)
        if is_spelled or name_of(node) in ("locals", "eval", "exec"):
            return True
        if isinstance(node, ast.Call) and name_of(node.func) == "vars" and not node.args:
            return True
    return False


def _converts(call: ast.AST) -> bool:
    """Tell whether a call gives the same point in time in another form."""
    if not isinstance(call, ast.Call):
        return False
    name, changed = _last_name(call.func), {each.arg for each in call.keywords}
    is_rounding = name == "replace" and not call.args and changed <= {"microsecond", "tzinfo"}
    return is_rounding or name in _CONVERSIONS


def _rounds(operation: ast.BinOp) -> bool:
    """Tell whether it goes by the calendar, as `// 86400` does, and not just to another unit."""
    is_unit = re.fullmatch(r"1(000)+(\.0)?|10 \*\* [369]", ast.unparse(operation.right))
    return isinstance(operation.op, ast.Mod) or (type(operation.op) is ast.FloorDiv and not is_unit)


def _may_match(key: ast.AST | None, other: ast.AST | None) -> bool:
    texts = [each.value for each in (key, other) if isinstance(each, ast.Constant)]
    return len(texts) < 2 or type(texts[0]) is not str or texts[0] == texts[1]


def _only_counts(node: ast.AST) -> bool:
    """Tell whether this asks only for a table's size or keys."""
    is_test = isinstance(node, ast.If | ast.While) or type(getattr(node, "ops", [0])[0]) in (
        ast.In,
        ast.NotIn,
    )
    return is_test or (isinstance(node, ast.Call) and name_of(node.func) == "len")


def _is_quiet(value: object) -> bool:
    """Tell whether this is a function or a class of a library that only shows and logs."""
    is_named = type(value) is FunctionType or issubclass(type(value), type)
    return is_named and has_flag(str(value.__module__).partition(".")[0], "is_quiet")


def _is_unset(node: ast.AST | None) -> bool:
    """Tell whether it is what a timer holds before its first reading."""
    return isinstance(node, ast.Constant) and node.value in (None, 0)


def _last_name(node: ast.AST) -> str:
    return name_of(node).lstrip(".")
