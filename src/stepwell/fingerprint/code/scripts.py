"""Digests the Python files that a child has run, without comments and what it never called."""

import ast
import re
from collections.abc import Collection, Iterator, Mapping

from stepwell.fingerprint.code.syntax import NOT_LITERAL, first_line, literal
from stepwell.fingerprint.files import digest_of

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_USED, _CONSTANT = "+", "="
# With these, code finds functions whose names it doesn't spell.
_DISCOVERING = frozenset(
    {"__dict__", "dir", "eval", "exec", "getattr", "getmembers", "globals", "hasattr"}
    | {"locals", "modules", "vars"}
)


def unused_functions(text: bytes, lines: Collection[int]) -> list[str]:
    """Name the functions that start at these lines, and the others with `_USED` in front.

    Constants are named too. Nothing shows whether one was read, so only a new one can be spare.
    """
    functions = list(_functions(tree := ast.parse(text)))
    constants = {_CONSTANT + name for name in map(_constant, tree.body) if name}
    used = {name for name, node in functions if first_line(node) not in lines}
    return sorted({_USED * (name in used) + name for name, _ in functions} | constants)


def digest_scripts(texts: Mapping[str, bytes], unused: Mapping[str, Collection[str]]) -> str:
    """Digest some files, without the helpers that nothing names. It may raise SyntaxError."""
    trees = {path: ast.parse(text) for path, text in texts.items()}
    for path, tree in trees.items():
        for name, node in list(_functions(tree)):
            if name in unused[path]:
                is_generator = any(isinstance(e, ast.Yield | ast.YieldFrom) for e in ast.walk(node))
                node.body = [ast.Expr(ast.Constant(f"{is_generator} {ast.get_docstring(node)}"))]
    words = {word for tree in trees.values() for node in ast.walk(tree) for word in _words(node)}
    imported = {word for tree in trees.values() for word in _imports(tree)}
    handed = {word for tree in trees.values() for word in _handed_on(tree)}
    digests = []
    for path, tree in sorted(trees.items()):
        # A test runner or the like imports a file by itself, and calls whatever it finds there.
        module = path.removesuffix(".py").removesuffix("/__init__").rpartition("/")[2]
        is_named = module in imported - handed
        used = (name[1:] for name in unused[path] if name[0] == _USED and "." not in name)
        is_main = b"__main__" in texts[path] and words.issuperset(used)
        if (is_named or is_main) and words.isdisjoint(_DISCOVERING):
            tree.body = [each for each in tree.body if not _is_spare(each, words, unused[path])]
        first = texts[path].partition(b"\n")[0]
        digests.append((path, first.hex() * first.startswith(b"#!"), ast.dump(tree)))
    return digest_of(digests)


def _functions(node: ast.AST, prefix: str = "") -> Iterator[tuple[str, _Function]]:
    for each in ast.iter_child_nodes(node):
        if isinstance(each, _Function):
            yield prefix + each.name, each
        elif isinstance(each, ast.stmt | ast.excepthandler):
            yield from _functions(each, prefix + f"{getattr(each, 'name', '') or ''}.".lstrip("."))


def _words(node: ast.AST) -> Iterator[str]:
    is_bound = isinstance(getattr(node, "ctx", None), ast.Store)
    for field in ("id" * (not is_bound), "attr", "value", "name" * isinstance(node, ast.alias)):
        if type(word := getattr(node, field, None)) is str:
            is_path = re.fullmatch(r"[\w.:]*", word)
            yield from re.findall(r"\w+" if is_path else r"\b[A-Z_]\w*", word)


def _imports(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom | ast.alias):
            yield from (getattr(node, "module", None) or getattr(node, "name", "")).split(".")


def _handed_on(tree: ast.Module) -> Iterator[str]:
    """Yield what may be a module in which a library looks names up, or that lends out them all."""
    nodes = list(ast.walk(tree))
    owners = {each.value for each in nodes if isinstance(each, ast.Attribute)}
    renamed = {each.asname: each.name for each in nodes if isinstance(each, ast.alias)}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.names[0].name == "*":
            yield from (node.module or "").split(".")
        elif isinstance(node, ast.Name | ast.Attribute | ast.Constant) and node not in owners:
            yield from (renamed.get(each, each).rpartition(".")[2] for each in _words(node))


def _constant(node: ast.stmt) -> str:
    match node:
        case ast.Assign([ast.Name(name)], value) if name.isupper():
            return name if literal(value) is not NOT_LITERAL else ""
    return ""


def _is_spare(node: ast.stmt, words: Collection[str], listed: Collection[str]) -> bool:
    if name := _constant(node):
        return name not in words and _CONSTANT + name not in listed
    if not isinstance(node, _Function) or node.name in words or node.name.startswith("__"):
        return False
    if _USED + node.name in listed:  # Its name has come from elsewhere, such as a config.
        return False
    defaults = filter(None, (*node.args.defaults, *node.args.kw_defaults))
    return not node.decorator_list and all(literal(each) is not NOT_LITERAL for each in defaults)
