"""A supervisor for the tests: runs one supervised task for each line of JSON on standard input."""

import gc
import importlib
import json
import os
import pickle
import signal
import sys
import traceback
from pathlib import Path

from stepwell.observe.process_tree import choose_observer, supervise
from stepwell.observe.watch import StepObserver, reopen_inherited


def task(request):
    root, scratch = Path(request["root"]), Path(request["scratch"])
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    log = os.open(scratch / "log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ.clear()
    os.environ.update(request["env"])
    os.chdir(root)
    sys.path[0] = str(root)
    steps = importlib.import_module("steps")  # It comes before the hooks, as under `sw.run`.
    reopen_inherited(())
    watch = steps.watch = StepObserver(
        root=root, journal=scratch / "journal", observer=request["observer"], own=[scratch]
    )
    answers = []
    for arguments in request["calls"]:
        watch.begin(**getattr(steps, "BEGIN", {}), **request["begin"])
        try:
            value = steps.step(*arguments)
        except Exception:
            value = RuntimeError(traceback.format_exc())
        answers.append((value, watch.end()))
    (scratch / "answers").write_bytes(pickle.dumps(answers))
    sys.stdout.flush()
    os._exit(0)


def become_nobody():
    import ctypes

    os.setgroups([])
    os.setgid(65534)
    os.setuid(65534)
    ctypes.CDLL(None).prctl(4, 1, 0, 0, 0)  # dumpable, as after an exec


def main():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if "--nobody" in sys.argv and os.getuid() == 0:
        for name in ("stepwell.observe.linux.tracer", "subprocess"):  # nobody may be unable to
            importlib.import_module(name)
        become_nobody()
    print(json.dumps(choose_observer("auto")), flush=True)
    gc.freeze()
    for line in sys.stdin:
        request = json.loads(line)
        journal = Path(request["scratch"], "journal")
        journal.unlink(missing_ok=True)
        code = supervise(
            lambda request=request: task(request),
            observer=request["observer"],
            journal=journal,
            started=lambda pid: print(pid, flush=True),
        )
        print(code, flush=True)


if __name__ == "__main__":
    main()
