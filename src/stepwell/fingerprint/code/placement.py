"""Counts the name of the project's folder for a function that takes it from a path.

The rest of the checkout's path never counts. But an experiment is often named after its folder,
and a copy of that folder brings the store along.
"""

import ast
import os
import re
from pathlib import PurePath

from stepwell.fingerprint.code.bytecode import References
from stepwell.fingerprint.code.links import Facts
from stepwell.fingerprint.code.modules import Module
from stepwell.fingerprint.files import digest_of

_TAKERS = frozenset({"basename", "name", "stem"})
_TO_FOLDER = (
    r"__file__.*\.parent|dirname\(.*__file__|cwd\(\)|\((['\"]\.['\"])?\)\.(resolve|absolute)"
)


def note_folder_name(facts: Facts, module: Module, node: ast.AST | None, found: References) -> None:
    words = found.attributes.union(chain[0] for chain in found.globals)
    if node is None or _TAKERS.isdisjoint(words):
        return
    root = module.modules.import_inputs.root

    def is_root(path: ast.expr) -> bool:
        if isinstance(path, ast.Name):
            value = (module.namespace or {}).get(path.id)
            return issubclass(type(value), str | PurePath) and str(value) == root
        return isinstance(path, ast.Attribute | ast.Call | ast.Subscript) and bool(
            re.search(_TO_FOLDER, ast.unparse(path))
        )

    if any(path and is_root(path) for path in map(_named_path, ast.walk(node))):
        facts.parts.append((module.part("global", "__file__"), digest_of(os.path.basename(root))))


def _named_path(node: ast.AST) -> ast.expr | None:
    """Return the path whose last part an expression takes."""
    match node:
        case ast.Attribute(path, "name" | "stem"):
            return path
        case ast.Call(ast.Attribute(_, "basename") | ast.Name("basename"), [path]):
            return path
    return None
