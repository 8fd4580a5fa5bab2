"""A command's two outputs go to its caller as they are, and into the store without secrets."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from stepwell.execute.messages import write_all
from stepwell.model import serial
from stepwell.model.records import StoredFile
from stepwell.store.store import Store

STREAMS = ("stdout", "stderr")  # A command's folder has a file for each that it has written to.
_ORDER = "order.json"  # This lists in turn which stream got how many bytes.
_LONGEST_LINE = 1 << 20
_MOST_LOGGED = 4 << 20  # The rest is only in the step's files.
# Once its reader has gone, a command may write this much more, and then finds its output closed.
_MOST_UNHEARD = 1 << 20
_BLOCK = 1 << 20


class Stream:
    """This is one of the two outputs of a running command."""

    def __init__(self, caller: int) -> None:
        self.caller = caller
        self.partial = b""  # A secret may go on in the next block, so only whole lines are kept.
        self.size = self.unheard = 0
        self.has_secret = False
        self.error: OSError | None = None  # The caller couldn't be written to.

    @property
    def is_cut(self) -> bool:
        return self.unheard > _MOST_UNHEARD


class OutputKeeper:
    """This passes on and keeps what a command writes, in the order in which it arrives."""

    def __init__(
        self, callers: Sequence[int], folder: Path, blank: Callable[[bytes], bytes]
    ) -> None:
        self.streams = [Stream(each) for each in callers]
        self._folder, self._blank = folder, blank
        self._order: list[list[int]] = []

    def take(self, number: int, data: bytes) -> bool:
        """Take a stream's next bytes, and tell whether it should stay open."""
        stream = self.streams[number]
        try:
            write_all(stream.caller, data) if stream.error is None else None
        except OSError as error:
            stream.error = error
        stream.unheard += len(data) if stream.error else 0
        text = stream.partial + data
        end = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
        if len(text) - end > _LONGEST_LINE:  # A cut at a space goes through no secret.
            end = text.rfind(b" ", end) + 1 or len(text)
        stream.partial = text[end:]
        self._keep(number, text[:end])
        return not stream.is_cut

    def close(self) -> None:
        for number, stream in enumerate(self.streams):
            self._keep(number, stream.partial)
        if len(self._order) > 1:
            (self._folder / _ORDER).write_bytes(serial.dumps(self._order))

    def _keep(self, number: int, text: bytes) -> None:
        if not text:
            return
        stream, kept = self.streams[number], self._blank(text)
        stream.has_secret |= kept != text
        with open(self._folder / STREAMS[number], "ab") as file:
            file.write(kept)
        if stream.size < _MOST_LOGGED and b"\0" not in kept:
            write_all(1, kept)
        stream.size += len(kept)
        if self._order and self._order[-1][0] == number:
            self._order[-1][1] += len(kept)
        else:
            self._order.append([number, len(kept)])


def replay(store: Store, files: Sequence[StoredFile]) -> None:
    """Write what a command once wrote to this process's own outputs."""
    kept = {file.path: file for file in files}
    paths = {n: store.objects.local(kept[e].digest) for n, e in enumerate(STREAMS) if e in kept}
    order = [[number, kept[STREAMS[number]].size] for number in paths]
    if _ORDER in kept:
        order = serial.loads(store.objects.get(kept[_ORDER].digest), list[list[int]])
    with ExitStack() as stack:
        sources = {number: stack.enter_context(open(path, "rb")) for number, path in paths.items()}
        for number, size in order:
            for start in range(0, size, _BLOCK):
                write_all(1 + number, sources[number].read(min(_BLOCK, size - start)))
