"""This module is about to go: use `CurrentState` and `ReuseDecider`."""

from collections.abc import Sequence
from typing import Any

from stepwell.reuse.current import CurrentState
from stepwell.reuse.decision import Decision, ReuseDecider
from stepwell.reuse.tasks import Task


class _Applying(ReuseDecider):  # moved
    def decide(self, tasks: Sequence[Task]) -> list[Decision]:
        decisions = super().decide(tasks)
        for decision in decisions:
            self.apply(decision)
        return decisions


class Kit:  # moved
    def __init__(self, *parts: Any, dry: bool = False) -> None:
        self.present = CurrentState(*parts)
        self.book, self.keys = self.present.book, self.present.keys
        self.judge = (_Applying if dry else ReuseDecider)(self.present, dry=dry)
