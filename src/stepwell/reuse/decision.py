"""The one decision: reuse a stored result, or run and say why."""

import os
import time
from collections.abc import Iterator, Sequence

from msgspec import Struct

from stepwell.filesystems.concurrency import concurrently
from stepwell.model.durations import format_seconds
from stepwell.model.options import Options
from stepwell.model.reads import ABSENT, Read
from stepwell.model.records import Reason, Result, StoredFile
from stepwell.reuse import written
from stepwell.reuse.contents import content_key, remote_files
from stepwell.reuse.current import CurrentState
from stepwell.reuse.forecast import Forecast
from stepwell.reuse.outputs import OUTPUT
from stepwell.reuse.reasons import Explainer, read_reason, unsure_reason
from stepwell.reuse.tasks import Call, Keys, Task
from stepwell.store.liveness import is_ahead
from stepwell.store.results import Damaged
from stepwell.store.store import Store
from stepwell.store.values import objects_of


class Decision(Struct):
    result: Result | None = None
    reasons: list[Reason] = []
    restore: list[StoredFile] = []


def accepts_uncheckable(options: Options) -> bool:
    return options.cache is True or options.max_age is not None


def never_reused(options: Options) -> bool:
    return options.cache is False or options.max_age == 0


def setting_reason(call: Call) -> Reason | None:
    """The setting, if any, that makes a step run whatever is stored."""
    options = call.node.options
    if call.node.on_exit:
        return Reason("setting", "on_exit")
    if never_reused(options):
        return Reason("setting", "cache=False" if options.cache is False else "max_age=0")
    return Reason("setting", call.forced) if call.forced else None


def _is_own(result: Result, task: Task) -> bool:
    """Whether this very step of a resumed run made it, and so has run as its settings ask."""
    return (result.run_id, result.step_id) == (task.call.facts["run_id"], task.call.node.id)


def _needed_objects(decision: Decision, result: Result) -> dict[str, int]:
    needed = {
        file.digest: file.size for file in (*result.outputs, *decision.restore) if file.digest
    }
    for value in (result.value, result.log):
        if value:
            needed |= objects_of(value)
    return needed


class ReuseDecider:
    """With `dry` nothing is downloaded, and what hits would do to files counts as done."""

    def __init__(
        self, store: Store, present: CurrentState, keys: Keys, *, dry: bool = False
    ) -> None:
        self._store = store
        self._present = present
        self._keys = keys
        self._dry = dry
        self._forecast = Forecast(present, store) if dry else None
        self._holding: dict[Read, bool] = {}

    def decide(self, tasks: Sequence[Task]) -> list[Decision]:
        """For the tasks of one step."""
        if not tasks:
            return []
        call = tasks[0].call
        setting = setting_reason(call)
        if setting and (call.node.on_exit or not call.resumed):
            return [Decision(reasons=[setting]) for _ in tasks]
        if not call.vantage.same_globals:
            unseen = Reason("unseen", "what the project reads at import")
            return [Decision(reasons=[setting or unseen]) for _ in tasks]
        self._holding.clear()  # earlier steps may have changed files since the last call
        found = self._store.results.newest([task.key for task in tasks])
        self._check_outputs(tasks, found)
        decisions = [self._judge(task, each) for task, each in zip(tasks, found, strict=True)]
        self._try_contents(tasks, decisions)
        self._check_objects(decisions)
        explainer = Explainer(self._store, self._keys, self._changed_reads)
        for task, decision in zip(tasks, decisions, strict=True):
            if setting and not (decision.result and _is_own(decision.result, task)):
                decision.result, decision.reasons, decision.restore = None, [setting], []
            if decision.result is None and not decision.reasons:
                decision.reasons = explainer.explain(task)
            if self._forecast:
                self._forecast.add(decision.restore)
        return decisions

    def is_outdated(self, result: Result, task: Task) -> bool:
        """Whether something that can be seen from here has changed since the task read it."""
        self._holding.clear()
        vantage, own = task.call.vantage, [file.path for file in result.written]
        return any(
            not self._holds(read, task, own)
            for read in result.reads
            if read.subject not in own
            and not vantage.settles(read)
            and vantage.sees(read.kind, read.subject)
        )

    def _check_outputs(self, tasks: Sequence[Task], found: Sequence[object]) -> None:
        """Side by side, as each may cost a request."""
        wanted = {
            read: task
            for task, result in zip(tasks, found, strict=True)
            if isinstance(result, Result)
            for read in result.reads
            if read.kind == OUTPUT
        }
        if wanted:
            holding = concurrently(lambda read: self._present.holds(read, wanted[read]), [*wanted])
            self._holding.update(zip(wanted, holding, strict=True))

    def _judge(self, task: Task, newest: Result | Damaged | None) -> Decision:
        if unhashable := [(n, v.unhashable) for n, v in task.keyed().items() if v.unhashable]:
            return Decision(reasons=[Reason("unhashable", *each) for each in unhashable])
        if newest is None:
            return Decision()
        if isinstance(newest, Damaged):
            return Decision(reasons=[Reason("damaged", "its record", "altered")])
        changed = self._changed_reads(newest, task)
        if not changed:
            return self._on_its_merits(newest, task)

        def state(kind: str, subject: str) -> str:
            return self._state(kind, subject, task)

        for variant in self._store.results.variants(newest.key, state):
            if not self._changed_reads(variant, task):
                decision = self._on_its_merits(variant, task)
                if decision.result:
                    return decision
        return Decision(reasons=changed)

    def _changed_reads(self, result: Result, task: Task) -> list[Reason]:
        outputs = written.lasting(result.written)
        vantage, reasons = task.call.vantage, []
        for read in result.reads:
            if vantage.settles(read):
                continue
            if not vantage.sees(read.kind, read.subject):
                reasons.append(Reason("unseen", read.subject))
            elif not self._holds(read, task, outputs):
                now = self._state(read.kind, read.subject, task)
                condition = "missing" if now == ABSENT else "changed"
                is_output = read.kind == OUTPUT
                reasons.append(
                    Reason(OUTPUT, read.subject, condition) if is_output else read_reason(read, now)
                )
        return reasons

    def _state(self, kind: str, subject: str, task: Task) -> str:
        coming = self._forecast and self._forecast.state(kind, subject)
        return coming or self._present.state(kind, subject, task)

    def _holds(self, read: Read, task: Task, outputs: list[str]) -> bool:
        if self._forecast and (coming := self._forecast.state(read.kind, read.subject)):
            return read.state in (coming, self._forecast.state(read.kind, read.subject, outputs))
        if self._present.is_of_the_run(read) or (outputs and read.kind in ("listing", "glob")):
            return self._present.holds(read, task, outputs)
        if (holds := self._holding.get(read)) is None:
            holds = self._holding[read] = self._present.holds(read, task)
        return holds

    def _on_its_merits(self, result: Result, task: Task) -> Decision:
        """Judge a result whose reads all hold."""
        reasons = list(self._doubts(result, task))
        if not result.written:
            return Decision(None if reasons else result, reasons)
        files = result.written
        if not task.call.vantage.same_files:
            outside = [f for f in files if os.path.isabs(f.path) and not f.appended]
            reasons += [Reason("unseen", file.path) for file in outside]
            files = [file for file in files if not os.path.isabs(file.path)]
        replay = written.Replay(files, self._present.root, self._store, once=task.call.resumed)
        reasons += replay.obstacles
        if reasons:
            return Decision(reasons=reasons)
        # An earlier hit of a plan may have changed what is intact now.
        extra = self._forecast.among(files, replay.changes) if self._forecast else []
        return Decision(result, restore=[*replay.changes, *extra])

    def _doubts(self, result: Result, task: Task) -> Iterator[Reason]:
        options = task.call.node.options
        if task.call.resumed and _is_own(result, task):
            return
        if not accepts_uncheckable(options):
            yield from map(unsure_reason, sorted({*result.uncheckable, *task.code.uncheckable}))
        if options.max_age is not None:
            setting = f"max_age={format_seconds(options.max_age)}"
            if is_ahead(result.finished):
                yield Reason("expired", setting, "dated in the future, and so may be")
            elif (age := time.time() - result.finished) >= options.max_age:
                yield Reason("expired", setting, format_seconds(age))
        for name in options.env:
            if not any(read.kind == "env" and read.subject == name for read in result.reads):
                yield Reason("env", name, "was added to `env`")

    def _try_contents(self, tasks: Sequence[Task], decisions: list[Decision]) -> None:
        """The same bytes under another version, or in another place, are the same input."""
        missed = {
            position: files
            for position, decision in enumerate(decisions)
            if not decision.result and (files := remote_files(tasks[position]))
        }
        if not missed:
            return
        remote = self._store.remote_files
        likely = remote.recall([file for files in missed.values() for file in files])
        keys = {
            position: key
            for position in missed
            if (key := content_key(tasks[position], self._keys, lambda f: likely.get(f.own)))
        }
        hopes: dict[int, Decision] = {}
        for position, newest in zip(
            keys, self._store.results.newest([*keys.values()]), strict=True
        ):
            decision = self._judge(tasks[position], newest)
            unsure = {likely[f.own] for f in missed[position] if not remote.fetched(f)}
            # A guess is worth a download only if the task would open the file anyway.
            if decision.result and unsure <= set(() if self._dry else decision.result.fetched):
                hopes[position] = decision
            elif not unsure:
                decisions[position].reasons = decisions[position].reasons or decision.reasons
        remote.confirm_all([f for each in hopes for f in missed[each] if not remote.fetched(f)])
        for position, decision in hopes.items():
            if content_key(tasks[position], self._keys, remote.fetched) == keys[position]:
                decisions[position] = decision

    def _check_objects(self, decisions: list[Decision]) -> None:
        needs = {
            position: needed
            for position, decision in enumerate(decisions)
            if decision.result and (needed := _needed_objects(decision, decision.result))
        }
        sizes = {digest: size for needed in needs.values() for digest, size in needed.items()}
        faults = self._store.objects.faults(sizes)
        for position, needed in needs.items():
            if damaged := [digest for digest in needed if digest in faults]:
                reason = Reason("damaged", f"object {damaged[0][:12]}", faults[damaged[0]])
                decisions[position] = Decision(reasons=[reason])
