"""Turning a command's template into a shell script in which no value is ever read as syntax.

Values reach the shell as arguments. A placeholder becomes a variable, quoted to suit the place
where it stands, so `{x}`, `"{x}"` and `'{x}'` all give the value as one word.
"""

import re
from typing import NamedTuple

from stepwell.authoring.callsite import mistake
from stepwell.authoring.strict_shell import strict

_TOKEN = re.compile(
    r"""(?P<brace>\{\{|\}\})
      | (?P<shell_braces>\$\{(?!\{)[^{}]*\})
      | \{(?P<name>[^\W\d]\w*)\}
      | (?P<stray>[{}])
      | (?<!<)<<-?[ \t]*(?P<quoted>['"\\]?)(?P<delimiter>[A-Za-z_]\w*)['"]?
      | \$\( | \\[^{}'] | \\' | .""",
    re.VERBOSE | re.DOTALL,
)
_VARIABLE = re.compile(r"\$\{?[#!]?([A-Za-z_]\w*)|\bprintenv\s+([A-Za-z_]\w*)")
_SET_BY_THE_SHELL = {"PWD", "OLDPWD", "PPID", "_"}
_EXPANSIONS = {"'": "'\"${%s}\"'", '"': "${%s}", "<<": "${%s}"}


class Script(NamedTuple):
    text: str
    placeholders: tuple[str, ...]  # in the order of the script's arguments
    variables: tuple[str, ...]  # those that the template names


class _Quoting:
    """Follows the shell's quoting far enough to know what surrounds a placeholder."""

    def __init__(self) -> None:
        self._open = [""]
        self._documents: list[tuple[str, bool]] = []
        self._line = ""

    @property
    def inside(self) -> str:
        return self._open[-1]

    def read(self, token: re.Match[str]) -> None:
        text, line = token.group(), self._line
        self._line = "" if text == "\n" else line + text
        if self.inside in ("<<", "<<'"):
            if text == "\n" and line.strip() == self._documents[0][0]:
                self._documents.pop(0)
                self._open.pop()
        elif self.inside == "'":
            if text.endswith("'"):
                self._open.pop()
        elif self.inside == "#":
            if text == "\n":
                self._open.pop()
        elif text == {"(": ")"}.get(self.inside, self.inside):
            self._open.pop()
        elif text in ("$(", "`"):
            self._open.append(text[-1])
        elif self.inside != '"':
            self._read_unquoted(token, line)

    def _read_unquoted(self, token: re.Match[str], line: str) -> None:
        text = token.group()
        if text in ("'", '"', "(") or (text == "#" and line[-1:] in ("", " ", "\t")):
            self._open.append(text)
        elif token["delimiter"]:
            self._documents.append((token["delimiter"], bool(token["quoted"])))
        elif text == "\n" and self._documents:
            self._open.append("<<'" if self._documents[0][1] else "<<")


def variables_named(script: str) -> set[str]:
    return {first or second for first, second in _VARIABLE.findall(script)} - _SET_BY_THE_SHELL


def compile_template(template: str) -> Script:
    placeholders: dict[str, str] = {}
    quoting = _Quoting()
    pieces, literal = [], []
    for token in _TOKEN.finditer(template.replace("\r\n", "\n")):
        if token["stray"]:
            raise mistake(
                f"the command has a '{token['stray']}' that isn't part of a {{placeholder}}",
                "Write literal braces twice, as in awk '{{print $1}}'.",
            )
        if name := token["name"]:
            if quoting.inside == "<<'":
                raise mistake(
                    f"{{{name}}} is in a quoted here-document, where the shell fills in nothing",
                    "Pass it to the program as an argument, before the <<.",
                )
            variable = placeholders.setdefault(name, f"_stepwell_{len(placeholders) + 1}")
            pieces.append(_EXPANSIONS.get(quoting.inside, '"${%s}"') % variable)
            literal.append(" ")
        else:
            pieces.append(token["brace"][0] if token["brace"] else token.group())
            literal.append(pieces[-1])
        quoting.read(token)
    assignments = "".join(f"{v}=${{{n}}}; " for n, v in enumerate(placeholders.values(), 1))
    return Script(
        f"{assignments}set --; {strict(''.join(pieces))}",
        tuple(placeholders),
        tuple(sorted(variables_named("".join(literal)))),
    )
