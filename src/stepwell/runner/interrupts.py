"""Ctrl-C and SIGTERM as requests to cancel, and Ctrl-Z as one to suspend the steps too."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from stepwell.execute.monitor import terminal


class Interrupted(BaseException):
    """Breaks off work that may take long and is safe to drop, such as hashing an input."""


class Interrupts:
    def __init__(self, cancel: Callable[[], None]) -> None:
        self._cancel = cancel
        self._breakable = False

    @contextmanager
    def caught(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as it is under nohup
            numbers.append(signal.SIGHUP)
        before = {number: signal.signal(number, self._handle) for number in numbers}
        if signal.getsignal(signal.SIGTSTP) is signal.SIG_DFL:
            before[signal.SIGTSTP] = signal.signal(signal.SIGTSTP, _suspend)
        try:
            yield
        finally:
            terminal.forget_interrupts()
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @contextmanager
    def breakable(self) -> Iterator[None]:
        self._breakable = True
        try:
            yield
        finally:
            self._breakable = False

    def _handle(self, number: int, _: object) -> None:
        if number == signal.SIGINT:
            terminal.note_interrupt()
        if self._breakable:
            self._breakable = False
            raise Interrupted
        self._cancel()


def _suspend(*_: object) -> None:
    terminal.suspend_steps()
    signal.signal(signal.SIGTSTP, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTSTP)  # returns once the shell lets this process go on
    signal.signal(signal.SIGTSTP, _suspend)
    terminal.continue_steps()
