"""What a run has to give: plain Python's results and files, or what is promised in their place."""

import bz2
import gzip
import lzma
import os
import re
import zlib
from dataclasses import dataclass
from itertools import chain

# Their bytes may hold the time, or depend on when they were flushed.
COMPRESSED = {".gz": gzip, ".bz2": bz2, ".xz": lzma}
STARTS_PROGRAMS = re.compile(r"subprocess|sw\.command|multiprocessing|ProcessPool|os\.system")


@dataclass
class Outcome:
    """What one run gave and left."""

    code: int
    report: dict  # as `--json` prints it
    stderr: str
    files: dict

    @property
    def has_failed(self):
        return bool(self.code) or self.report.get("status") != "succeeded"

    @property
    def result(self):
        return self.report["result"]


@dataclass
class Difference:
    """A broken promise."""

    mode: str
    part: str  # the name of the part that shows it, or "run"
    check: str
    detail: str

    def __str__(self):
        return f"[{self.mode}] {self.part}: {self.check}: {' '.join(self.detail.split())[:600]}"


def snapshot(root):
    """Give what each path of the project holds."""
    found = {}
    for folder, folders, names in os.walk(root):
        folders[:] = [name for name in folders if name not in (".stepwell", "__pycache__")]
        for name in folders + names:
            path = os.path.join(folder, name)
            found[os.path.relpath(path, root)] = _content(path)
    return found


def _content(path):
    if os.path.islink(path):
        return f"a link to {os.readlink(path)}"
    if os.path.isdir(path):
        return "a folder"
    with open(path, "rb") as file:
        content = file.read()
    if compression := COMPRESSED.get(os.path.splitext(path)[1]):
        try:
            content = compression.decompress(content)
        except (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError) as error:
            return f"damaged: {error}"
    if re.search(r"\.(log|rows)\b[^/]*$", path):  # unordered steps share these
        return sorted(content.splitlines(keepends=True))
    return ("a program", content) if os.access(path, os.X_OK) else content


def compare(project, mode, got, plains, like, passed):
    """Yield the part's name, the check and the detail of each difference.

    `plains` has the outcomes of plain Python by mode, of which `like` applies. `passed` has those
    of Stepwell that showed no difference.
    """
    if got.has_failed:
        yield from _failure(project, mode, got)
        return
    if not isinstance(got.result, dict):
        yield "run", "result", repr(got.result)
        return
    plain, spoiled = plains[like], set()
    for each in project.parts:
        # One that was given a wrong number says nothing new.
        if each.source not in spoiled:
            found = chain(
                _values(each, got, plain),
                _draws(project, each, mode, got, plain, passed),
                _files(project, each, got, plain),
                _reuse(project, each, mode, got, plain, plains["cold"]),
            )
            if first := next(found, None):
                yield each.part.name, *first
        if each.source in spoiled or got.result[each.key]["out"] != plain.result[each.key]["out"]:
            spoiled.add(each.key)
    for check, detail in _files(project, None, got, plain):
        yield "run", check, detail


def _owner(project, text):
    """Give the part whose number ends a name in the text."""
    found = re.search(r"[a-zA-Z]_(\d+)\b", text)
    return next((each for each in project.parts if found and each.number == int(found[1])), None)


def _errors(got):
    """Give the name of the step, if there is one, the message and the remedy of each failure."""
    steps = [step for step in got.report.get("steps", []) if step["status"] == "failed"]
    errors = [(s["name"], s.get("error") or s["failed_items"][0]["error"]) for s in steps]
    errors += [("", got.report["error"])] if got.report.get("error") else []
    # A mistake that is found before the run starts is only printed.
    is_mistake = got.code == 2 or "UsageError: " in got.stderr
    printed = ("", got.stderr[-600:], got.stderr[-600:] * is_mistake)
    return [(step, error["message"], error.get("hint") or "") for step, error in errors] or [
        printed
    ]


def _failure(project, mode, got):
    """A run may fail only as a refusal that the part allows, which has a name and a remedy."""
    for step, message, hint in _errors(got):
        owner = _owner(project, f"{step} {message}")
        suspects = [owner] if owner else project.parts
        if not any(_may_refuse(project, each, mode, message, hint) for each in suspects):
            name = owner.part.name if owner else "run"
            yield name, "failed", f"exit {got.code}: {step}: {message} {hint}"


def _may_refuse(project, each, mode, message, hint):
    part, said = each.part, f"{message} {hint}"
    if part.ignored and mode == "job" and project.ships:
        return f"data_{each.number}" in said and "stayed behind" in said
    is_elsewhere = mode in ("fresh", "job")
    # No other process can import a script, so its compressors and iterators can't be sent.
    if is_elsewhere and project.is_script and re.search(r"gzip|lzma|iterator", part.name):
        return hint and "script's global" in said
    is_elsewhere |= each.wrapper == "dynamic"  # that body has a process of its own
    is_allowed = is_elsewhere if part.refusal == "elsewhere" else part.refusal
    return is_allowed and hint and re.search(part.names, said)


def _values(each, got, plain):
    part, ours, theirs = each.part, got.result[each.key]["out"], plain.result[each.key]["out"]
    if ours != theirs:
        yield "result", f"{ours}, and in plain Python {theirs}"
    if part.refusal == "must":
        yield "unrefused", f"a change to {part.names} was a step's only effect"
    # The lines of progress name arguments and globals too, as reasons.
    said = re.sub(r"(?m)^(running|ran|reused) .*", "", got.stderr)
    if part.warns and not re.search(part.names, said):
        yield "unsaid", f"a change to {part.names} was lost, and the run doesn't name it"


def _draws(project, each, mode, got, plain, passed):
    part, draws = each.part, got.result[each.key].get("draws")
    if draws is None:
        return
    numbers = list(chain.from_iterable(draws))
    if len(set(numbers)) != len(numbers):
        yield "equal draws", str(draws)
    theirs = plain.result[each.key]["draws"]
    if part.keeps_numbers and project.follows_all(each) and draws[0] != theirs[0]:
        yield "script's draws", f"{draws[0]}, and in plain Python {theirs[0]}"
    first = mode.removesuffix("-again") if mode.endswith("-again") else "cold"
    if part.seed:
        first, is_same = "cold", not (part.seed == "parameter" and mode == "other")
    elif mode in ("parallel", "job") or (mode == "fresh" and not project.refreshes):  # new stores
        is_same = False
    elif first in passed and _must_be_reused(project, each, mode, got, passed[first]):
        is_same = True
    else:
        return
    if (
        first in passed
        and (draws == (before := passed[first].result[each.key]["draws"])) != is_same
    ):
        yield "stream", f"{draws}, and in the mode {first} {before}"


def _files(project, each, got, plain):
    for path in sorted(got.files.keys() | plain.files.keys()):
        ours, theirs = got.files.get(path, "missing"), plain.files.get(path, "missing")
        if ours != theirs and _owner(project, path) is each:
            yield "files", f"{path} is {ours!r:.200}, and in plain Python {theirs!r:.200}"


def _is_as_before(project, each, now, before):
    """Whether the part was given and gave the same, and nothing in it is uncheckable."""
    if project.observe == "python" and STARTS_PROGRAMS.search(each.part.code):
        return False
    keys = {each.key, each.source} & now.result.keys()
    return all(now.result[key]["out"] == before.result[key]["out"] for key in keys)


def _must_be_reused(project, each, mode, now, before):
    return mode in each.part.reused_in and _is_as_before(project, each, now, before)


def _reuse(project, each, mode, got, plain, cold):
    is_whole = _must_be_reused(project, each, mode, plain, cold)
    is_steady = mode == "reused" and each.part.is_steady
    if not is_whole and not (is_steady and _is_as_before(project, each, plain, cold)):
        return
    for step in got.report["steps"]:
        ran = step["items"]["ran"] if "items" in step else step["status"] == "ran"
        is_held = is_whole or f"@sw.step\ndef {step['name']}(" in each.part.code
        # The body of a dynamic pipeline runs every time, and so it has no reasons.
        if ran and is_held and step.get("reasons") and _owner(project, step["name"]) is each:
            reasons = [reason["message"] for reason in step["reasons"]]
            yield "not reused", f"{step['id']} ran: {reasons} {step.get('notes', '')}"
