"""Reads the cases of the reuse rule. tests/reuse/cases/README.md describes their format."""

import re
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[1] / "reuse/cases"
# These are texts of stepwell.yaml, for tests whose fallback half can wait for the slow tier.
CONFIGS = [
    pytest.param("", id="kernel"),
    pytest.param("observe: python", id="python", marks=pytest.mark.slow),
]
BEFORE, AFTER = 0, 1

_CHANGE = re.compile("«(.*?)→(.*?)»", re.DOTALL)


@dataclass(frozen=True)
class Case:
    """A small project, a change to it, and what that change must lead to."""

    topic: str  # This is the name of the file that holds the case.
    name: str  # This is also the name of the case's module.
    outcome: str
    fields: dict[str, str]
    text: str

    @property
    def needs(self) -> str:
        return self.fields.get("needs", "")

    @property
    def id(self) -> str:
        return "-".join(filter(None, [self.topic, self.needs.replace(" ", ""), self.name]))

    @property
    def marks(self) -> list[pytest.MarkDecorator]:
        if not self.needs.startswith("python "):
            return [pytest.mark.slow, pytest.mark.extras] if self.needs else []
        oldest = tuple(map(int, self.needs.removeprefix("python ").split(".")))
        return [pytest.mark.skipif(sys.version_info < oldest, reason=f"needs {self.needs}")]

    def sections(self, version: int) -> dict[str, str]:
        """Return the text under each heading, as it is before the change or after it."""
        text = _CHANGE.sub(lambda change: change[version + 1], self.text)
        code, *rest = re.split(r"^--- ?(.*)\n", text, flags=re.M)
        sections = {f"{self.name}.py": code} if code else {}
        sections.update(zip(rest[::2], rest[1::2], strict=True))
        sections.pop("", None)
        return sections


def read_cases(folder: str, known_fields: set[str]) -> list[Case]:
    """Return the cases in a folder. A field that their runner wouldn't check is an error."""
    cases = [
        case
        for path in sorted((FOLDER / folder).glob("*.txt"))
        for case in parse_cases(path.stem, path.read_text("utf-8"))
    ]
    assert cases, f"{FOLDER / folder} holds no cases"
    taken = set(sys.stdlib_module_names)
    for case in cases:
        assert case.name not in taken, f"{case.id} needs a title that no other module or case has"
        taken.add(case.name)
        unknown = case.fields.keys() - known_fields - {"needs"}
        assert not unknown, f"{case.id} has the unknown fields {sorted(unknown)}"
    return cases


def parse_cases(topic: str, text: str) -> list[Case]:
    _, *pieces = re.split(r"^=== (.*)\n", text, flags=re.M)
    cases = []
    for heading, body in zip(pieces[::2], pieces[1::2], strict=True):
        name = re.sub(r"\W+", "_", heading.partition(" | ")[0].lower()).strip("_")
        _, outcome, *rest = heading.replace("@@", name).split(" | ")
        fields = dict(each.partition(": ")[::2] for each in rest)
        body = body.replace("@@", name).rstrip("\n") + "\n"
        cases.append(Case(topic, name, outcome, fields, body))
    return cases
