"""What an engine starts: `python -m stepwell.job VERSION PYTHON STORE RUN NAME`.

The first two arguments keep their meaning in every release, so any two can tell that they differ.
"""

import os
import sys
from pathlib import Path

from stepwell.model.errors import DamagedError, StepwellError, UsageError
from stepwell.model.version import __version__


def _check_versions(stepwell: str, python: str) -> None:
    here = f"{sys.version_info.major}.{sys.version_info.minor}"
    for name, ours, theirs in (("Stepwell", __version__, stepwell), ("Python", here, python)):
        if ours != theirs:
            raise UsageError(
                f"the worker has {name} {ours}, and the driver has {name} {theirs}",
                f"Use the same version of {name} in both places.",
            )


def main(stepwell: str, python: str, *work: str) -> int:
    try:
        _check_versions(stepwell, python)
        store, run_id, name, *second_stage = work
        if not second_stage:
            from stepwell.jobs.bootstrap import arrive

            arrive(store, run_id, name)
        from stepwell.jobs.work import work as run

        return run(store, run_id, name, int(second_stage[0]), Path(second_stage[1]))
    except StepwellError as error:
        print(f"error: {error}", file=sys.stderr)
        return os.EX_DATAERR if isinstance(error, DamagedError) else 2


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
