"""A job's news, sent to the store in pieces as it comes."""

import threading
from contextlib import suppress

from stepwell.filesystems.volume import Volume
from stepwell.jobs.mailbox import Done, Mailbox, News
from stepwell.model import serial
from stepwell.model.attempts import Remains
from stepwell.model.errors import StorageError

_SEND_SECONDS = 0.5


class Outbox:
    def __init__(self, volume: Volume, mailbox: Mailbox, job: int, first: News) -> None:
        self._volume = volume
        self._mailbox = mailbox
        self._job = job
        self._sent = 0
        self._queued = [first]
        self._open = News()
        self._lock = threading.Lock()
        self._sending = threading.Lock()
        self._closed = threading.Event()
        self._send()
        self._thread = threading.Thread(
            target=self._keep_sending, name="stepwell-news", daemon=True
        )
        self._thread.start()

    def output(self, index: int, text: bytes) -> None:
        with self._lock:
            self._open.output.append((index, text))

    def done(self, done: Done) -> None:
        with self._lock:
            self._open.done.append(done)

    def stopped(self, remains: Remains) -> None:
        with self._lock:
            self._open.stopped.append(remains)

    def flush(self) -> None:
        with suppress(StorageError):  # it stays queued, and `close` reports a fault that lasts
            self._send()

    def close(self, terminated: bool) -> None:
        self._closed.set()
        self._thread.join()
        self._open.terminated = terminated
        self._send()

    def _keep_sending(self) -> None:
        while not self._closed.wait(_SEND_SECONDS):
            self.flush()

    def _send(self) -> None:
        with self._sending:
            with self._lock:
                if self._open != News():
                    self._queued.append(self._open)
                    self._open = News()
            while self._queued:
                key = self._mailbox.news_key(self._job, self._sent)
                self._volume.put(key, serial.dumps(self._queued[0]))
                self._sent += 1
                del self._queued[0]
