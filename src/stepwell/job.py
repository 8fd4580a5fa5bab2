"""An engine starts this module: `python -m stepwell.job VERSION PYTHON STORE RUN NAME`.

The first two arguments keep their meaning in every release, so any two can tell that they differ.
"""

import os
import sys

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
        from stepwell.jobs.bootstrap import bootstrap_job, is_restarted

        store, run_id, name, *rest = work
        if not is_restarted(rest):
            bootstrap_job(store, run_id, name)
        from stepwell.jobs.worker import run_job

        return run_job(store, run_id, name, rest)
    except StepwellError as error:
        print(f"error: {error}", file=sys.stderr)
        return os.EX_DATAERR if isinstance(error, DamagedError) else 2


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
