"""Reducing a project that fails to the fewest parts and the simplest settings that fail alike."""

import shutil
from dataclasses import MISSING, fields, replace

from differential.modes import Trial


def shrink(trial, difference):
    """Give the smallest trial that fails the same check in the same mode, and its differences."""
    found, count = [difference], 0
    while True:
        for project in _simpler(trial.project, difference.part):
            count += 1
            smaller = Trial(project, trial.folder.with_name(f"{project.seed}-{count}"), trial.bin)
            differences = smaller.run([difference.mode])
            if any(_kind(each) == _kind(difference) for each in differences):
                trial, found = smaller, differences
                break
            shutil.rmtree(smaller.folder)
        else:
            return trial, found


def _kind(difference):
    return difference.mode, difference.part, difference.check


def _simpler(project, blamed):
    parts = project.parts
    if len(parts) > 1:
        alone = [[each] for each in parts if each.part.name == blamed]
        others = [each for each in parts if each.part.name != blamed]
        for kept in [*alone, *([p for p in parts if p is not gone] for gone in others)]:
            keys = {"n", "3", *(each.key for each in kept)}
            kept = [each if each.source in keys else replace(each, source="n") for each in kept]
            yield replace(project, parts=tuple(kept))
    yield from _with_a_default(project)
    for place, each in enumerate(parts):
        for simpler in _with_a_default(each):
            yield replace(project, parts=(*parts[:place], simpler, *parts[place + 1 :]))


def _with_a_default(value):
    for field in fields(value):
        if field.default not in (MISSING, getattr(value, field.name)):
            yield replace(value, **{field.name: field.default})
