"""Running Slurm's commands."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

from stepwell.model.errors import StepwellError, UsageError

_PATIENCE = 120
_PING = "Slurm's controller doesn't answer. Try `scontrol ping`."
# These would hide jobs from the listings, or change what `sbatch` makes and prints.
_MEDDLING = ("SQUEUE_", "SCANCEL_", "SACCT_", "SBATCH_ARRAY", "SBATCH_WAIT", "SBATCH_ERROR")
# The other SLURM_ variables describe the job that the driver itself may be running in.
_CLIENT_SETTINGS = ("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT")
_PASSING_FAULT = re.compile(r"timed out|Unable to contact|temporarily|Zero Bytes|try again", re.I)


class NoAnswerError(StepwellError):
    """The controller is busy or down, and may or may not have done what was asked."""


def locate(command: str) -> str:
    if path := shutil.which(command):
        return os.path.abspath(path)
    raise UsageError(
        f"the slurm backend needs `{command}`, which isn't on PATH",
        "Run Stepwell on a machine that can submit Slurm jobs, such as a login node.",
    )


def run(
    command: str,
    *arguments: str,
    script: str = "",
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
) -> str:
    """Its output. If it fails, the error's message is the command's own."""
    try:
        done = subprocess.run(
            [locate(command), *arguments],
            input=os.fsencode(script),
            env={**_environment(), **(env or {})},
            cwd=cwd,
            capture_output=True,
            timeout=_PATIENCE,
            start_new_session=True,  # Ctrl-C must not leave a submission's outcome unknown
        )
    except subprocess.TimeoutExpired:
        raise NoAnswerError(f"{command} timed out after {_PATIENCE} s", _PING) from None
    except (OSError, ValueError) as error:
        raise StepwellError(f"{command} can't be started: {error}") from error
    if done.returncode:
        said = done.stderr.decode(errors="replace").replace(f"{command}: error: ", "")
        message = f"{command} failed: {'; '.join(said.strip().splitlines())}"
        if _PASSING_FAULT.search(said):
            raise NoAnswerError(message, _PING)
        raise StepwellError(message)
    return done.stdout.decode(errors="replace")


def _environment() -> dict[str, str]:
    unwanted = (*_MEDDLING, "SLURM_") if "SLURM_JOB_ID" in os.environ else _MEDDLING
    return {
        name: value
        for name, value in os.environ.items()
        if name.startswith(_CLIENT_SETTINGS) or not name.startswith(unwanted)
    }
