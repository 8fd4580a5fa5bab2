"""Reading values that are typed as JSON or as Python literals."""

import ast
import json
import re
import warnings

_JSON_WORDS = {"true": True, "false": False, "null": None}
_WORDS = {**_JSON_WORDS, "inf": float("inf"), "nan": float("nan")}
_BRACKETS = ("[]", "()", "{}")
_QUOTES = "'\"\u2018\u2019\u201c\u201d"
# Other text that Python would read, such as `2024_01`, `1,5` or `3j`, is more often a name.
_SCALAR = r"None|True|False|set\(\)|[+-]?(\d{1,3}(_\d{3})+(\.\d*)?|(\d*\.\d+|\d+\.)([eE][+-]?\d+)?)"
# A pattern such as `[0-9]+`, or a template such as `{name}.csv`, starts otherwise.
_SURELY_MEANT = rf"([\[({{]\s*)+([{_QUOTES}]|(-?[\d.]+|None|True|False)\s*[,:])"


class Malformed(ValueError):
    """Text was meant as a literal, and isn't one."""

    def __init__(self, cause: str) -> None:
        example = """['a', 'b'] or {"rate": 0.5}"""
        super().__init__(f"Write it like {example}, in quotes for the shell. {cause}")


class _Words(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        if node.id != "set" and node.id not in _WORDS:
            raise Malformed(f"The text {node.id} has no quotes")
        return ast.Constant(_WORDS[node.id]) if node.id in _WORDS else node


def literal(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns of a `\d` in text.
            return ast.literal_eval(_Words().visit(ast.parse(text.strip(), mode="eval")))
    except SyntaxError as error:
        raise Malformed(f"Python says: {error.msg}") from None
    except Malformed:
        raise
    except (ValueError, TypeError, RecursionError, MemoryError):
        raise Malformed("It may hold only plain values") from None


def literal_or_text(text: str) -> object:
    """Read a value of which no type is known."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        bare = text.strip()
    is_enclosed = bare[:1] + bare[-1:] in (*_BRACKETS, "''", '""')
    if re.match(_SURELY_MEANT, bare):
        return literal(text)
    try:
        return literal(text) if is_enclosed or re.fullmatch(_SCALAR, bare) else text
    except Malformed:
        return text


def entries(text: str) -> tuple[list[object], bool]:
    """The entries of a collection, and whether they are bare words that are still to be read."""
    text = text.strip()
    cause = Malformed("An entry has a stray quote or bracket")
    if text.startswith((*"[({", "set()")) or any(quote in text for quote in _QUOTES):
        try:
            found = literal(text)
        except Malformed as error:
            cause = error
        else:
            if isinstance(found, dict) and found:
                raise Malformed("This is a dict")
            if isinstance(found, set):
                return sorted(found, key=repr), False
            return list(found) if isinstance(found, list | tuple | dict) else [found], False
    # A shell takes the quotes out of ['a','b'].
    inner = text[1:-1]
    if text[:1] + text[-1:] in _BRACKETS and all(map(_is_whole, inner.split(","))):
        text = inner.strip().removesuffix(",")
    words = [word.strip() for word in text.split(",")] if text else []
    if not all(map(_is_whole, words)):
        raise cause
    return [*words], True


def _is_whole(word: str) -> bool:
    """Whether it starts with no quote, and closes each bracket that it opens."""
    depth = 0
    for each in word:
        depth += (each in "[({") - (each in "])}")
        if depth < 0:
            return False
    return not depth and not word.lstrip(" [({").startswith(tuple(_QUOTES))
