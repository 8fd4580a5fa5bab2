"""The parts of the reuse rule, put together the same way for a driver and for a job."""

from collections.abc import Mapping, Sequence

from stepwell.fingerprint.code.reader import CodeReader
from stepwell.fingerprint.project import Project
from stepwell.fingerprint.state.states import States
from stepwell.model.secrecy import secret_values
from stepwell.observe.footprint import FileState
from stepwell.reuse.code import CodeBook, Name
from stepwell.reuse.current import CurrentState
from stepwell.reuse.decision import ReuseDecider
from stepwell.reuse.tasks import Keys
from stepwell.store.store import Store


class Kit:
    def __init__(
        self,
        store: Store,
        project: Project,
        import_reads: Mapping[str, Sequence[tuple[int, str, str]]],
        anonymous: Mapping[Name, list[object]],
        states: States,
        *,
        dry: bool = False,
    ) -> None:
        surroundings = FileState(project.root, store.digests, store.conceal, store.own)
        reader = CodeReader(
            project, conceal=store.conceal, import_reads=import_reads, state=surroundings.state
        )
        self.book = CodeBook(reader, anonymous, states, store.conceal)
        self.keys = Keys(self.book, secret_values(), store.conceal)
        self.present = CurrentState(project.root, store, surroundings, self.book)
        self.judge = ReuseDecider(store, self.present, self.keys, dry=dry)
