"""joblib keeps its workers for later. Killed, they leave warnings of leaks in the step's log."""

import sys
from contextlib import suppress
from typing import Any


def _executor() -> Any:
    return getattr(sys.modules.get("joblib.externals.loky.reusable_executor"), "_executor", None)


class KeptPool:
    def __init__(self) -> None:
        self._inherited = _executor()  # the driver's, and not ours to close

    def close_if_new(self) -> None:
        executor = _executor()
        if executor is not None and executor is not self._inherited:
            # These names are private. If they go, the workers are still ended with the task.
            with suppress(AttributeError, TypeError):
                executor.terminate(kill_workers=True)
                for remove_folder in executor._temp_folder_manager._finalizers.values():
                    remove_folder()
                sys.modules["multiprocessing.util"]._run_finalizers()
