"""This module tells a look that only guards a write from one that may decide the result.

`if os.path.exists(p): os.remove(p)` before writing `p` is a guard. The same test before
`n = int(open(p).read())` is not: that step does something else once it has made the file.
"""

import ast
import functools
import linecache
from enum import Enum, auto

_REMOVALS = frozenset({"remove", "unlink", "rmdir", "rmtree"})
_HOUSEKEEPING = _REMOVALS | {"mkdir", "makedirs", "print", "debug", "info", "warn", "warning"}
_PICKING = (ast.Subscript, ast.NamedExpr, ast.ListComp, ast.GeneratorExp)
_LEAVING = (ast.Return, ast.Yield, ast.YieldFrom, ast.Break, ast.Continue)


class Purpose(Enum):
    """This says why the code tests a path that it goes on to write."""

    DECIDES = auto()  # The step may do something else, depending on the answer.
    GUARDS = auto()  # The answer makes no difference once the path has been written.
    PREPARES = auto()  # It guards, and only making folders and messages depend on it.
    MAY_CLEAR = auto()  # It guards, and something may be removed.
    CLEARS = auto()  # It guards, and whatever it finds is removed.


def _parsed(file: str) -> ast.Module:
    linecache.checkcache(file)
    return _parse("".join(linecache.getlines(file)))


@functools.lru_cache(maxsize=8)
def _parse(source: str) -> ast.Module:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def is_sweep(file: str, line: int) -> bool:
    """Tell whether the listing at this line only feeds a loop that removes what it names."""
    for node in ast.walk(_parsed(file)):
        if isinstance(node, ast.For) and _spans(node.iter, line):
            picks = any(isinstance(part, _PICKING) for part in ast.walk(node.iter))
            return not picks and _removes(node) and _only_sweeps(node.body + node.orelse, node)
    return False


def _only_sweeps(body: list[ast.stmt], loop: ast.For) -> bool:
    def sweeps(statement: ast.stmt) -> bool:
        if isinstance(statement, ast.If):
            return _only_sweeps(statement.body + statement.orelse, loop)
        if isinstance(statement, ast.Try):
            handled = [each for handler in statement.handlers for each in handler.body]
            parts = [*statement.body, *handled, *statement.orelse, *statement.finalbody]
            return _only_sweeps(parts, loop)
        if isinstance(statement, ast.Assign):  # It may make the entry's whole path.
            is_local = all(isinstance(target, ast.Name) for target in statement.targets)
            return is_local and _is_joined(statement.value)
        return _only_tidies([statement])

    return isinstance(loop.target, ast.Name) and all(map(sweeps, body))


def _is_joined(value: ast.expr) -> bool:
    if isinstance(value, ast.Call):
        return ast.unparse(value.func) in ("os.path.join", "Path")
    return isinstance(value, ast.BinOp) and isinstance(value.op, ast.Div)


def _removes(node: ast.AST) -> bool:
    return any(_called(each) in _REMOVALS for each in ast.walk(node))


def purpose_of_test(file: str, line: int) -> Purpose:
    """Work out from the source why the code at this line looks at a path."""
    tree = _parsed(file)
    scope: ast.AST = tree
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and _spans(node, line):
            scope = node
        elif isinstance(node, ast.If) and _spans(node.test, line):
            return _purpose_of_branch(node, scope)
        elif isinstance(node, ast.Assert) and _spans(node, line):
            return Purpose.GUARDS
        elif isinstance(node, ast.keyword) and node.arg == "header" and _spans(node, line):
            return Purpose.GUARDS  # The step appends to a table.
    return Purpose.DECIDES


def _purpose_of_branch(branch: ast.If, scope: ast.AST) -> Purpose:
    if any(isinstance(node, ast.NamedExpr) for node in ast.walk(branch)):
        return Purpose.DECIDES
    only_tidies = _only_tidies(branch.body + branch.orelse)
    if isinstance(branch.test, ast.UnaryOp) and isinstance(branch.test.op, ast.Not):
        if not (_only_tidies(branch.orelse) and _keeps_to_itself(branch, scope)):
            return Purpose.DECIDES
    elif not only_tidies:
        return Purpose.DECIDES
    elif _clears(branch):
        return Purpose.CLEARS
    elif _removes(branch) and not _removed(branch) & set(map(_operand, ast.walk(branch.test))):
        return Purpose.DECIDES  # It decides whether another path is removed.
    if _removes(branch):
        return Purpose.MAY_CLEAR
    fails = any(isinstance(node, ast.Raise) for node in ast.walk(branch))
    return Purpose.PREPARES if only_tidies and not fails else Purpose.GUARDS


def _clears(branch: ast.If) -> bool:
    """Tell whether a branch removes the very path that it tests for."""
    test = branch.test
    either = isinstance(test, ast.BoolOp) and isinstance(test.op, ast.Or)
    tested = {_operand(each) for each in (vars(test)["values"] if either else [test])}
    return None not in tested and tested <= _removed(branch)


def _removed(branch: ast.If) -> set[str | None]:
    return {_operand(vars(each)["value"]) for each in branch.body if _called(each) in _REMOVALS}


def _operand(call: ast.AST) -> str | None:
    """Return the path that a call is about, as the source spells it."""
    if not isinstance(call, ast.Call):
        return None
    path = call.args[0] if call.args else getattr(call.func, "value", call.func)
    while isinstance(path, ast.Call) and ast.unparse(path.func) in ("str", "Path") and path.args:
        if len(path.args) > 1:
            break
        path = path.args[0]
    return ast.unparse(path)


def _spans(node: ast.stmt | ast.expr | ast.keyword, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)


def _called(statement: ast.AST) -> str | None:
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        return ast.unparse(statement.value.func).rpartition(".")[2]
    return None


def _only_tidies(body: list[ast.stmt]) -> bool:
    return all(
        isinstance(statement, ast.Pass | ast.Raise) or _called(statement) in _HOUSEKEEPING
        for statement in body
    )


def _keeps_to_itself(branch: ast.If, scope: ast.AST) -> bool:
    """Tell whether the rest of the function can know of the branch only by the file it made."""
    inside = {node for statement in branch.body for node in ast.walk(statement)}
    if any(isinstance(node, _LEAVING) for node in inside):
        return False
    touched: set[str] = set()
    for node in inside:
        if isinstance(node, ast.Assign):
            touched.update(*map(_names, node.targets))
        elif isinstance(node, ast.AugAssign | ast.AnnAssign):
            touched |= _names(node.target)
        elif isinstance(node, ast.Attribute) and node.attr in ("append", "add", "extend", "update"):
            touched |= _names(node.value)
    outside = (node for node in ast.walk(scope) if node not in inside)
    return not any(isinstance(node, ast.Name) and node.id in touched for node in outside)


def _names(target: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(target) if isinstance(node, ast.Name)}
