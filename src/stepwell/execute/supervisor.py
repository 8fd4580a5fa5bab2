"""The supervisor: a process that forks a task process for each batch, and watches over it.

There is one for each slot. It traces its task, and ends whatever the task leaves running. It runs
no user code, so every task starts from the same state.
"""

import os
import pickle
import signal
import socket
import struct
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

from stepwell.execute.messages import JOURNAL_FILE
from stepwell.execute.process.streams import redirect_output
from stepwell.execute.process.task import ProcessSetup, become_fresh_interpreter, run_batch
from stepwell.loading.program import Program
from stepwell.model.debug import debug, stop_debugging
from stepwell.observe.process_tree import choose_observer, supervise
from stepwell.store.liveness import this_driver

_MESSAGE_BYTES = 1 << 14


class Supervisor(NamedTuple):
    """Serves the requests that a `SupervisorHandle` sends down the channel.

    It answers with numbers: first its own process id, and then, for each batch, the task
    process's id and its exit code.
    """

    channel: socket.socket
    program: Program
    terminal: tuple[int, int]  # These are the driver's descriptors for input and errors.
    handlers: dict[int, Any]  # A task gets back these signal handlers of the project's.

    def serve(self) -> None:
        """Return once the driver has closed the channel, or has died."""
        with suppress(ConnectionError):
            self._send(os.getpid())
            while (request := socket.recv_fds(self.channel, _MESSAGE_BYTES, 4))[0]:
                self._supervise(request[0], request[1])

    def _supervise(self, message: bytes, descriptors: list[int]) -> None:
        folder, observe, forks, grace = pickle.loads(message)
        # `unread` is the monitor's end of the output pipe. While the supervisor holds it too, a
        # step can still print after the monitor has died.
        reports, output, requests, unread = descriptors
        observer = choose_observer(observe)[0]
        setup = ProcessSetup(
            folder, observer, reports, output, requests, self.terminal, this_driver()
        )

        def start() -> NoReturn:
            stop_debugging()
            self.channel.close()
            os.close(unread)
            for number, handler in self.handlers.items():
                signal.signal(number, handler)
            redirect_output(output)
            if forks:
                run_batch(self.program, setup)
            become_fresh_interpreter(self.program, setup)

        def started(pid: int) -> None:
            for descriptor in (reports, output, requests):
                os.close(descriptor)
            self._send(pid)

        journal = setup.folder / JOURNAL_FILE
        with open(unread, "rb") as rest:
            code = supervise(
                start, observer=observer, journal=journal, started=started, grace=grace
            )
            try:
                self._send(code)
            except ConnectionError:
                from stepwell.execute.remains import keep_last_output

                debug("the monitor has died, so the task's last output stays in %s", folder)
                keep_last_output(setup.folder, rest.read() or b"")
                raise

    def _send(self, number: int) -> None:
        self.channel.sendall(struct.pack("i", number))
