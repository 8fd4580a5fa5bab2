"""Digests of syntax, without whatever can't change a result: layout, docstrings, step options."""

import ast
from collections.abc import Collection, Iterator

from stepwell.fingerprint.code.bytecode import Chain, Import, References
from stepwell.fingerprint.code.facts import digest_of

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
NOT_LITERAL = object()

_LAYOUT_FIELDS = ("ctx", "kind", "type_comment", "simple")


class Normaliser:
    """Reads the syntax of one source, knowing the names under which it has imported Stepwell."""

    def __init__(self, stepwell_names: Collection[str]) -> None:
        self._stepwell_names = stepwell_names

    def function_digest(self, node: Function) -> str:
        """Parameters, defaults and body. Decorators and annotations belong to the statement."""
        kind = isinstance(node, ast.AsyncFunctionDef)
        return self._digest([kind, _parameters(node.args, typed=False), node.body], bodies=True)

    def statement_digest(self, nodes: list[ast.AST]) -> str:
        """All but the bodies of functions, which have digests of their own."""
        return self._digest(nodes, bodies=False)

    def whole_digest(self, node: ast.AST) -> str:
        return self._digest(node, bodies=True)

    def references(self, nodes: list[ast.AST]) -> References:
        """What statements use when they run, which leaves out the bodies of their functions."""
        found = References()
        pending: list[object] = [nodes]
        while pending:
            item = pending.pop()
            if isinstance(item, ast.Name | ast.Attribute) and (chain := _plain_chain(item)):
                found.attributes.update(chain[1:])
                if len(chain) > 1 or not isinstance(item.ctx, ast.Store):
                    found.globals.append(chain)
            elif isinstance(item, ast.AST) and not _is_filler(item):
                _note(item, found)
                pending += self._children(item, bodies=False)[::-1]
            elif isinstance(item, list):
                pending += item[::-1]
        return found

    def decorators(self, node: Definition) -> list[ast.expr]:
        return [each for each in node.decorator_list if not self.declares_step(each)]

    def declares_step(self, node: ast.expr) -> bool:
        chain = _plain_chain(node.func if isinstance(node, ast.Call) else node)
        if not chain or chain[0] not in self._stepwell_names:
            return False
        return chain[-1] in ("step", "pipeline")

    def _digest(self, nodes: object, *, bodies: bool) -> str:
        # A loop, since a long chain of operators nests deeper than Python recurses.
        tokens: list[object] = []
        fields: set[ast.AST] = set()
        pending = [nodes]
        while pending:
            item = pending.pop()
            if isinstance(item, ast.ClassDef):
                fields.update(each for each in ast.walk(item) if isinstance(each, ast.AnnAssign))
            elif bodies and isinstance(item, ast.AnnAssign) and item.value and item not in fields:
                item = ast.Assign([item.target], item.value)  # a local's annotation never runs
            if isinstance(item, ast.AST):
                tokens.append(type(item).__name__)
                pending.append(self._children(item, bodies))
            elif isinstance(item, list):
                kept = [each for each in item if not _is_filler(each)]
                tokens.append(len(kept))
                pending += kept
            else:
                tokens.append(("int", hex(item)) if type(item) is int else (item,))
        return digest_of(tokens)

    def _children(self, node: ast.AST, bodies: bool) -> list[object]:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            decorators = self.decorators(node)
            # A decorator may act on annotations, and so may the function around this one.
            typed = bodies or bool(decorators)
            signature = [_parameters(node.args, typed), node.returns if typed else None]
            return [node.name, decorators, signature, node.body if bodies else None]
        if isinstance(node, ast.Call) and self.declares_step(node):
            return [node.func, node.args]
        return [getattr(node, name, None) for name in node._fields if name not in _LAYOUT_FIELDS]

    def class_digest(self, node: ast.ClassDef) -> str:
        """The class statement without its plain methods, whose order means nothing."""
        body = [
            each
            for each in node.body
            if not isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef) or self.decorators(each)
        ]
        return self._digest([node.decorator_list, node.bases, node.keywords, body], bodies=False)


def spine(node: ast.AST) -> Chain:
    """The names along an expression, through calls and subscripts: `a.b()[0].c` gives a, b, c."""
    names: list[str] = []
    while not isinstance(node, ast.Name):
        if isinstance(node, ast.Attribute):
            names.append(node.attr)
        if isinstance(node, ast.Call):
            node = node.func
        elif isinstance(node, ast.Attribute | ast.Subscript | ast.Starred):
            node = node.value
        else:
            return ()
    return (node.id, *reversed(names))


def imports_of(node: ast.AST) -> Iterator[tuple[str, Import]]:
    """Each name that an import statement binds; a star import binds `*`."""
    if isinstance(node, ast.Import):
        for each in node.names:
            name = each.asname or each.name.partition(".")[0]
            yield name, Import(0, each.name, top_only=each.asname is None)
    elif isinstance(node, ast.ImportFrom):
        for each in node.names:
            yield each.asname or each.name, Import(node.level, node.module or "", each.name)


def literal(node: ast.expr | None) -> object:
    """The value of a literal, or NOT_LITERAL."""
    try:
        return NOT_LITERAL if node is None else ast.literal_eval(node)
    except (ValueError, TypeError, RecursionError):
        return NOT_LITERAL


def _parameters(arguments: ast.arguments, typed: bool) -> list[object]:
    groups = [arguments.posonlyargs, arguments.args, arguments.kwonlyargs]
    groups += [[each] if each else [] for each in (arguments.vararg, arguments.kwarg)]
    names = [[[each.arg, each.annotation if typed else None] for each in group] for group in groups]
    return [names, arguments.defaults, arguments.kw_defaults]


def _is_filler(node: object) -> bool:
    bare_constant = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return bare_constant or isinstance(node, ast.Pass)


def _plain_chain(node: ast.AST) -> Chain:
    names: list[str] = []
    while isinstance(node, ast.Attribute):
        names.append(node.attr)
        node = node.value
    return (node.id, *reversed(names)) if isinstance(node, ast.Name) else ()


def _note(node: ast.AST, found: References) -> None:
    if isinstance(node, ast.Attribute):
        found.attributes.add(node.attr)
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):
        found.strings.append(node.value)
    elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
        found.globals.append((node.target.id,))
    elif isinstance(node, ast.ClassDef):
        imports = [pair for each in node.body for pair in imports_of(each)]
        found.imports += imports
        found.globals += [(name,) for name, _ in imports]  # they become attributes, used anywhere
