"""These functions draw a pipeline's graph as text, Mermaid or DOT."""

from collections.abc import Sequence
from typing import NamedTuple

from stepwell.config.settings import DEFAULT_TARGET


class Box(NamedTuple):
    """One node as a diagram shows it. It holds only text, so drawing needs no loaded pipeline."""

    id: str
    kind: str  # It is "step", "map", "dynamic" or "exit".
    target: str
    backend: str
    needs: list[str]

    @property
    def lines(self) -> list[str]:
        kind = "" if self.kind == "step" else f" ({self.kind})"
        return [self.id + kind, placed(self.target, self.backend)]


def placed(target: str, backend: str) -> str:
    """Say where a step runs, leaving out the name of the default target."""
    return backend if target == DEFAULT_TARGET else f"{target}: {backend}"


def as_rows(boxes: Sequence[Box]) -> list[list[str]]:
    return [[*box.lines, f"<- {', '.join(box.needs)}" if box.needs else ""] for box in boxes]


def as_mermaid(boxes: Sequence[Box]) -> list[str]:
    def escaped(text: str) -> str:
        return "".join(c if c.isalnum() or c in " _-.:()" else f"#{ord(c)};" for c in text)

    names = {box.id: f"n{number}" for number, box in enumerate(boxes)}
    lines = ["flowchart TD"]
    for box in boxes:
        label = "<br/>".join(map(escaped, box.lines))
        shape = f'[["{label}"]]' if box.kind == "map" else f'["{label}"]'
        lines.append(f"  {names[box.id]}{shape}")
    return lines + [f"  {names[need]} --> {names[box.id]}" for box in boxes for need in box.needs]


def as_dot(boxes: Sequence[Box]) -> list[str]:
    def quoted(*texts: str) -> str:
        escaped = (text.replace("\\", "\\\\").replace('"', '\\"') for text in texts)
        return '"' + "\\n".join(escaped) + '"'

    lines = ["digraph pipeline {", "  node [shape=box];"]
    for box in boxes:
        shape = ", shape=box3d" if box.kind == "map" else ""
        lines.append(f"  {quoted(box.id)} [label={quoted(*box.lines)}{shape}];")
    lines += [f"  {quoted(need)} -> {quoted(box.id)};" for box in boxes for need in box.needs]
    return [*lines, "}"]
