"""Tells a look that only guards a write from one that may decide the step's result.

`if os.path.exists(p): os.remove(p)` before writing `p` is a guard. The same test before
`n = int(open(p).read())` is not: that step does something else once it has made the file.
"""

import ast
import linecache

_HOUSEKEEPING = frozenset(
    {
        *("remove", "unlink", "rmdir", "rmtree", "mkdir", "makedirs"),
        *("print", "debug", "info", "warn", "warning"),
    }
)
_LEAVING = (ast.Return, ast.Yield, ast.YieldFrom, ast.Break, ast.Continue)


def is_guard(file: str, line: int) -> bool:
    """Whether the test on this line makes no difference once the path has been written."""
    linecache.checkcache(file)
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return False
    scope: ast.AST = tree
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and _spans(node, line):
            scope = node
        elif isinstance(node, ast.If) and _spans(node.test, line):
            if isinstance(node.test, ast.UnaryOp) and isinstance(node.test.op, ast.Not):
                return _only_tidies(node.orelse) and _keeps_to_itself(node, scope)
            return _only_tidies(node.body) and _only_tidies(node.orelse)
        elif isinstance(node, ast.Assert) and _spans(node, line):
            return True
        elif isinstance(node, ast.keyword) and node.arg == "header" and _spans(node, line):
            return True  # of a table that is appended to
    return False


def _spans(node: ast.stmt | ast.expr | ast.keyword, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)


def _only_tidies(body: list[ast.stmt]) -> bool:
    def tidies(statement: ast.stmt) -> bool:
        if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
            return ast.unparse(statement.value.func).rpartition(".")[2] in _HOUSEKEEPING
        return isinstance(statement, ast.Pass | ast.Raise)

    return all(map(tidies, body))


def _keeps_to_itself(branch: ast.If, scope: ast.AST) -> bool:
    """Whether the rest of the function can tell that the branch ran only by the file it made."""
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
