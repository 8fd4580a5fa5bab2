"""Reasons and remedies in words."""

from stepwell.model.reads import Uncheckable
from stepwell.model.records import Reason

_NOUNS = {
    "code": "the code of {}",
    "global": "the global {}",
    "argument": "the argument {}",
    "file": "the file {}",
    "listing": "the listing of {}",
    "program": "the program {}",
    "env": "the variable {}",
    "library": "the library {}",
    "label": "the label {}",
    "metric": "the metric {}",
    "context": "its {}",
    "url": "the location of {}",
    "image": "{}",
    "python": "{}",
    "rules": "{}",
    "seed": "the seed of {}",
}
_SENTENCES = {
    "new": "it has no earlier result",
    "empty": "it has no items",
    "setting": "{subject} makes it run",
    "expired": "its result is {detail} old, and {subject}",
    "damaged": "{subject} is {detail} in the store",
    "unhashable": "the argument {subject} can't be hashed: {detail}",
    "unseen": "{subject} can be checked only on its target",
    "stream": "it draws from {subject}, and its place among the run's calls changed",
    "root": "its result holds the path of another checkout",
}
_OUTPUT_STATES = {
    "changed": "{}, which it wrote, has changed",
    "missing": "{}, which it wrote, is missing",
    "stray": "it may remove {}, and the store has no copy of that",
    "unkept": "the store has no copy of what it appended to {}",
}
_TOP_LEVEL = ".<module>"
_AT_IMPORT = {"is now used": "now counts", "is no longer used": "no longer counts"}
_WHOLE = {"label": "the labels", "metric": "the upstream metrics"}
_ACCEPT = "set cache=True or max_age=... to accept that"
_UNCHECKABLE = {
    "connection": ("it connects to {}", f"Take the data's version as an argument, or {_ACCEPT}."),
    "clock": ("it asks for the date ({})", f"Take the date as a parameter, or {_ACCEPT}."),
    "process": (
        "it starts {}, whose reads can't be seen",
        "Set cache=True or max_age=... to accept that.",
    ),
    "database": (
        "{}, which was opened outside the steps, was written while it ran",
        f"Open it in the step that writes to it, or {_ACCEPT}.",
    ),
    "unfinished": (
        "it leaves {} running, which is stopped and may not have finished",
        f"Wait for it or end it in the step, or {_ACCEPT}.",
    ),
    "path": ("it reads {}, which can't be checked", f"Read a regular file, or {_ACCEPT}."),
    "runs": ("it reads the run {}", f"Pass what it needs as an argument, or {_ACCEPT}."),
    "nested": (
        "it runs the pipeline {}",
        "The inner steps are reused as usual. Set cache=True to reuse this one too.",
    ),
    "import": (
        "it imports {}, which can't be found before sys.path is changed",
        f"Change sys.path at the top of the file, or {_ACCEPT}.",
    ),
    "value": ("it uses {}, which can't be hashed", f"Make that inside the step, or {_ACCEPT}."),
}


def _uncheckable(kind: str, subject: str) -> tuple[str, str]:
    cause, remedy = _UNCHECKABLE.get(kind, _UNCHECKABLE["path"])
    return cause.format(subject), remedy


def sentence(reason: Reason) -> str:
    if reason.kind == "uncheckable":
        return _uncheckable(reason.detail, reason.subject)[0]
    if reason.kind == "output":
        return _OUTPUT_STATES.get(reason.detail, _OUTPUT_STATES["changed"]).format(reason.subject)
    if reason.kind in _SENTENCES:
        return _SENTENCES[reason.kind].format(subject=reason.subject, detail=reason.detail)
    if reason.kind == "code" and reason.subject.endswith(_TOP_LEVEL):
        counted = _AT_IMPORT.get(reason.detail, reason.detail)
        return f"what {reason.subject.removesuffix(_TOP_LEVEL)} does at import {counted}"
    if not reason.subject and reason.kind in _WHOLE:
        return f"{_WHOLE[reason.kind]} {reason.detail}"
    return f"{_NOUNS.get(reason.kind, '{}').format(reason.subject)} {reason.detail}"


def reason_json(reason: Reason) -> dict[str, str]:
    return {"kind": reason.kind, "subject": reason.subject, "message": sentence(reason)}


def uncheckable_note(unsure: Uncheckable, remedy: str = "") -> str:
    cause, usual = _uncheckable(unsure.kind, unsure.subject)
    return f"It won't be reused: {cause}. {remedy or usual}"


def unhashable_note(argument: str, why: str) -> str:
    return (
        f"It won't be reused: the argument {argument} can't be hashed ({why}). "
        f'Pass plain data, or set ignore=["{argument}"] if it can\'t affect the result.'
    )


def changed_note(subject: str) -> str:
    return (
        f"Its result isn't kept for reuse: {subject} changed while it ran. "
        "If the step changes that itself, have it write to another file."
    )
