"""This module fills values into a format's command, so that no shell ever reads one as syntax.

A plain value is written in. Any other reaches the command in a variable, and the placeholder
becomes a reference to that. The reference is quoted to suit the innermost shell, and escaped for
each shell around that one, so the value is filled in last.
"""

import itertools
import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from string import Formatter
from typing import NamedTuple

from stepwell.authoring.command import EXPANSIONS
from stepwell.model.errors import StepwellError

_PLAIN = re.compile(r"[\w./+@%:=-]+")
_MARK = re.compile(r"\0(\d+)\0")
_TOKEN = re.compile(r"\0\d+\0|\\[^\0]|\$\(|\$'|\$\{[^}]*\}|[<>]&|.", re.DOTALL)
_SHELLS = ("ash", "bash", "dash", "ksh", "sh", "zsh")
# After these, any text of the script may be evaluated, or quotes no longer mean what they do.
_EVALUATION = re.compile(
    r"(^|[;&|(){}\n`!]|\b(if|then|else|do|while|command|builtin|\w+=\S*)\s)\s*"
    r"(eval|let|trap|alias|declare|typeset)\s|\(\(|\$\[|(?<!<)<<(?!<)|(?<![\w.*)])\$'"
    r"|\[\[[^]]*\s-(eq|ne|lt|le|gt|ge|v)\s"
    rf"|(\||<<<|xargs\b)[^|;&]*?(?<![\w.-])({'|'.join(_SHELLS)})(?![\w./-])"
    rf"|(?<![\w.-])({'|'.join(_SHELLS)})\s[^|;&]*<<<"
)
# These hand their arguments to a shell.
_REINTERPRETERS = ("ssh", "su", "runuser", "watch", "parallel")
_TAKE_A_PROGRAM = r"[gmn]?awk|sed|perl|ruby"
_PATH_LIKE = re.compile(r"(\0\d+\0|\$\{\w+\}|[\w./+@%:=,*?~$\1-])*")


class CommandTemplate(NamedTuple):
    """A command that is cut at its placeholders, so that each can be filled in its own way."""

    texts: list[str]  # They lie around the fields, so there is one more.
    fields: list[str]  # Each is a name, or from `parse_template` a format string of its own.

    def values(self, *args: object, **kwargs: object) -> list[str]:
        """Give the text of each field that `parse_template` found, as `str.format` would."""
        return [field.format(*args, **kwargs) for field in self.fields]

    def joined(self, values: Sequence[str]) -> str:
        return "".join(text + value for text, value in zip(self.texts, [*values, ""], strict=True))


def split_template(command: str, placeholder: str) -> CommandTemplate:
    """Cut a command at a regular expression, whose one group gives each placeholder's name."""
    pieces = re.split(placeholder, command)
    return CommandTemplate(pieces[::2], pieces[1::2])


def parse_template(command: str) -> CommandTemplate:
    """Cut a command at the placeholders that `str.format` would fill."""
    texts, fields = [""], []
    unnumbered = itertools.count()
    for text, name, spec, conversion in Formatter().parse(command):
        texts[-1] += text
        if name is not None:
            name = f"{next(unnumbered)}{name}" if name[:1] in ("", ".", "[") else name
            fields.append(f"{{{name}{f'!{conversion}' if conversion else ''}:{spec}}}")
            texts.append("")
    return CommandTemplate(texts, fields)


@dataclass
class _ShellWord:
    """A word of a simple command, with what is needed to quote the placeholders in it."""

    text: str = ""  # Its program gets this text, in which \1 stands for a command's output.
    # These are the numbers of its placeholders, each with the quote around it.
    marks: list[tuple[int, str]] = field(default_factory=list)
    inner: list[list["_ShellWord"]] = field(default_factory=list)  # They stand in $(...).


class _CommandSplitter:
    """This parser splits a script into simple commands, and those into words.

    Unlike the parser of `sw.command`, it accepts any text and takes the quotes off each word, so
    that a word which is another shell's script can be split in turn.
    """

    def __init__(self, script: str) -> None:
        self._tokens = iter(_TOKEN.findall(script))

    def commands(self, end: str = "") -> list[list[_ShellWord]]:
        commands = [[_ShellWord()]]
        for token in self._tokens:
            word = commands[-1][-1]
            if token == end:
                break
            if token == "#" and word == _ShellWord():
                while next(self._tokens, "\n") != "\n":
                    pass
                commands.append([_ShellWord()])
            elif token in ("'", '"'):
                self._quoted(word, token)
            elif token == "(":
                commands += [*self.commands(")"), [_ShellWord()]]
            elif token in (";", "&", "|", "\n", ")"):
                commands.append([_ShellWord()])
            elif token in (" ", "\t", "<", ">", "<&", ">&", "\\\n"):
                commands[-1].append(_ShellWord())
            else:
                self._add(word, token, "")
        return [[word for word in words if word.text] for words in commands]

    def _quoted(self, word: _ShellWord, quote: str) -> None:
        for token in self._tokens:
            if quote == "'" and "'" in token:
                word.text += token[:-1]
                return
            if token == quote:
                return
            self._add(word, token, quote)

    def _add(self, word: _ShellWord, token: str, quote: str) -> None:
        if mark := _MARK.fullmatch(token):
            word.marks.append((int(mark[1]), quote))
        elif quote != "'" and token in ("$(", "`"):
            word.inner += self.commands(")" if token == "$(" else "`")
            token = "\1"
        elif quote != "'" and token[0] == "\\" and (not quote or token[1:] in '$`"\\\n'):
            token = token[1:].strip("\n")
        word.text += token


def _script_of(words: list[_ShellWord]) -> _ShellWord | None:
    """Return the word that a shell takes as its script, if the command starts a shell."""
    names = [os.path.basename(word.text) for word in words]
    shell = next((n for n, name in enumerate(names) if name in _SHELLS), len(words))
    has_script = False
    for before, word in zip(words[shell:], words[shell + 1 :], strict=False):
        if re.fullmatch(r"-[a-zA-Z]*c[a-zA-Z]*", word.text):
            has_script = True
        elif not word.text.startswith(("-", "+")) and not re.fullmatch(r"[-+]\w*o", before.text):
            return word if has_script else None
    return None


def _escaped(reference: str, quote: str) -> str:
    if quote == "'":
        return reference.replace("'", "'\\''")
    return re.sub(r'[\\"$`]', r"\\\g<0>", reference) if quote else shlex.quote(reference)


def _is_data(word: _ShellWord, words: list[_ShellWord]) -> bool:
    """Tell whether no program will take the word for code, as far as that can be known."""
    names = [os.path.basename(each.text) for each in words]
    if any(name in _REINTERPRETERS for name in names):
        return False
    before = names[: next(n for n, each in enumerate(words) if each is word)]
    # bash evaluates the subscript in a variable's name.
    tests_a_name = before[-1:] == ["-v"] and {"test", "[", "printf"} & {*before}
    if tests_a_name or {"read", "unset"} & {*before[:2]}:
        return False
    operands = [name for name in before if not name.startswith("-")]
    if operands and re.fullmatch(_TAKE_A_PROGRAM, operands[-1]):
        return False
    return bool({"echo", "printf"} & {*before[:2]} or _PATH_LIKE.fullmatch(word.text))


def _references(script: str) -> dict[int, str]:
    """Give the text to write for each placeholder that can be filled safely."""
    if _EVALUATION.search(script):
        return {}
    commands = _CommandSplitter(script).commands()
    # What is assigned here could be spliced into another shell's script.
    splices = any("$" in each.text for words in commands if (each := _script_of(words)))
    return _in_commands(commands, splices)


def _in_commands(commands: list[list[_ShellWord]], splices: bool) -> dict[int, str]:
    found: dict[int, str] = {}
    for words in commands:
        script = _script_of(words)
        for word in words:
            if word is script:
                inner = _references(word.text)
                found |= {n: _escaped(inner[n], quote) for n, quote in word.marks if n in inner}
            elif _is_data(word, words) and not (splices and _may_be_kept(word, words)):
                found |= {n: EXPANSIONS[quote] % _variable(n) for n, quote in word.marks}
                found |= _in_commands(word.inner, splices)
    return found


def _may_be_kept(word: _ShellWord, words: list[_ShellWord]) -> bool:
    return words[0].text in ("for", "set") or bool(re.match(r"\w+=", word.text))


def _variable(number: int) -> str:
    return f"STEPWELL_NAME_{number}"


def fill_safely(
    template: CommandTemplate,
    values: Sequence[str],
    entrypoint: Sequence[str] = (),
    remedy: str = "Change it",
) -> tuple[str, dict[str, str]]:
    """Return the command with its placeholders filled, and the variables that it then needs.

    `remedy` starts the hint for a value that can't be filled in safely.
    """
    awkward = {n: value for n, value in enumerate(values) if value and not _PLAIN.fullmatch(value)}
    shown = [f"\0{n}\0" if n in awkward else value for n, value in enumerate(values)]
    marked = template.joined(shown)
    references = _references(f"{shlex.join(entrypoint)} {marked}") if awkward else {}
    if refused := [value for n, value in awkward.items() if n not in references]:
        raise StepwellError(
            f"the name {refused[0]!r} isn't plain, and its placeholder stands in text that may be "
            "run as code",
            f"{remedy}, or make the placeholder an argument of its own.",
        )
    command = _MARK.sub(lambda mark: references[int(mark[1])], marked)
    return command, {_variable(n): value for n, value in awkward.items()}
