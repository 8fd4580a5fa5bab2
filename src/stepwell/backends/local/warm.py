"""The warm process: a fork of the driver, taken once the project is imported and traced.

It forks a keeper for each slot. A keeper forks a task process for each batch and supervises it.
Neither runs any user code, so every task starts from the same state.
"""

import gc
import os
import pickle
import signal
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from stepwell.loading.program import Program

NUMBER_BYTES = 4
_USUAL_THRESHOLD = 2000  # of the garbage collector, which the driver runs more rarely
_MESSAGE_BYTES = 1 << 14
_OUR_HANDLERS = {
    signal.SIGCHLD: signal.SIG_DFL,
    signal.SIGHUP: signal.SIG_DFL,
    signal.SIGINT: signal.SIG_IGN,
    signal.SIGQUIT: signal.SIG_IGN,
    signal.SIGTERM: signal.SIG_IGN,
}


class _Script(NamedTuple):
    """What the driver had before it left the terminal to itself, and a task gets back."""

    terminal: tuple[int, int]  # the descriptors for input and errors
    handlers: dict[int, Any]  # by signal


def serve(channel: socket.socket, program: Program) -> NoReturn:
    try:
        script = _detach()
        keepers = []
        while (request := socket.recv_fds(channel, 1, 1))[0]:
            _warm_up(program)
            for descriptor in request[1]:
                if (pid := os.fork()) == 0:
                    channel.close()
                    _keep(socket.socket(fileno=descriptor), program, script)
                keepers.append(pid)
                os.close(descriptor)
        _end(keepers)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(0)


def _detach() -> _Script:
    """Leave the terminal's signals to the driver."""
    os.setsid()
    signal.set_wakeup_fd(-1)
    handlers: dict[int, Any] = {signal.SIGINT: signal.default_int_handler}
    for number, ours in _OUR_HANDLERS.items():
        handler = signal.signal(number, ours)
        # An event loop's handlers do nothing without the loop, which stays in the driver.
        owner = getattr(getattr(handler, "func", handler), "__module__", None) or ""
        if callable(handler) and not owner.startswith(("asyncio", "stepwell.")):
            handlers[number] = handler
    null = os.open(os.devnull, os.O_RDWR)
    terminal = os.dup(0), os.dup(2)
    os.dup2(null, 0)
    os.dup2(null, 1)
    if null > 2:
        os.close(null)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    if asyncio := sys.modules.get("asyncio"):  # a notebook's loop is running
        asyncio._set_running_loop(None)
        if sys.version_info < (3, 12):  # later ones forget the thread's loop at a fork
            with suppress(AttributeError):
                policy = asyncio.get_event_loop_policy()
                policy._local = type(policy._local)()
    return _Script(terminal, handlers)


_warmed = False


def _warm_up(program: Program) -> None:
    """What every task would otherwise do for itself. A fully reused run never gets here."""
    global _warmed
    if not _warmed:
        _warmed = True
        from stepwell.execute import resources
        from stepwell.execute.process import task  # noqa: F401
        from stepwell.execute.process.lazy_generators import process_makers
        from stepwell.fingerprint.generators import process_generators
        from stepwell.observe import supervise, watch
        from stepwell.store.encoding import codecs, pickling, unpickling  # noqa: F401

        supervise.choose_observer("auto")
        resources.loaded_pools()
        process_generators()
        process_makers()
        watch.prepare(program.root)
        gc.freeze()
        gc.set_threshold(min(gc.get_threshold()[0], _USUAL_THRESHOLD))


def _end(keepers: list[int]) -> None:
    # Repeated, since a keeper heeds the signal only while it supervises a batch.
    while keepers := [pid for pid in keepers if not os.waitpid(pid, os.WNOHANG)[0]]:
        for pid in keepers:
            os.kill(pid, signal.SIGTERM)
        time.sleep(0.001)


def _keep(channel: socket.socket, program: Program, script: _Script) -> NoReturn:
    try:
        with suppress(ConnectionError):
            _say(channel, os.getpid())
            while (message := socket.recv_fds(channel, _MESSAGE_BYTES, 4))[0]:
                _run_batch(channel, message[0], message[1], program, script)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(0)


def _run_batch(
    channel: socket.socket,
    message: bytes,
    descriptors: list[int],
    program: Program,
    script: _Script,
) -> None:
    from stepwell.execute.messages import JOURNAL_FILE
    from stepwell.execute.process import spawned, streams
    from stepwell.execute.process.task import Launch, run_batch
    from stepwell.observe.supervise import choose_observer, supervise
    from stepwell.store.liveness import this_driver

    folder, observe, forks, grace = pickle.loads(message)
    # While the keeper has the host's end of the pipe, a step can still print if the host dies.
    reports, output, requests, unread = descriptors
    observer = choose_observer(observe)[0]
    launch = Launch(
        Path(folder), observer, reports, output, requests, script.terminal, this_driver()
    )

    def start() -> NoReturn:
        channel.close()
        os.close(unread)
        for number, handler in script.handlers.items():
            signal.signal(number, handler)
        streams.redirect_output(output)
        if forks:
            run_batch(program, launch)
        spawned.become(program, launch)

    def started(pid: int) -> None:
        for descriptor in (reports, output, requests):
            os.close(descriptor)
        _say(channel, pid)

    journal = launch.folder / JOURNAL_FILE
    with open(unread, "rb") as rest:
        code = supervise(start, observer=observer, journal=journal, started=started, grace=grace)
        try:
            _say(channel, code)
        except ConnectionError:
            from stepwell.execute.monitor.remains import keep_last_output

            keep_last_output(launch.folder, rest.read() or b"")
            raise


def _say(channel: socket.socket, number: int) -> None:
    channel.sendall(number.to_bytes(NUMBER_BYTES, "little", signed=True))
