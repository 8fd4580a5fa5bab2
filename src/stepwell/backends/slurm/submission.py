"""What `sbatch` is given: its options, and the script."""

import math
import re
import shlex
from collections.abc import Sequence

from stepwell.backends.protocol import INDEX_VARIABLE
from stepwell.backends.slurm.target import SLURM_TIME, SlurmTarget
from stepwell.model.errors import UsageError
from stepwell.model.units import to_seconds

_NEEDED = "Remove it: Stepwell needs its own setting to follow the jobs."
_RESERVED = {
    **dict.fromkeys(["--array", "-a"], "Maps become arrays. Limit them with `max_parallel`."),
    **dict.fromkeys(["--output", "-o", "--error", "-e"], "Name a folder with `logs`."),
    **dict.fromkeys(["--clusters", "--cluster", "-M"], "Set SLURM_CLUSTERS instead."),
    **dict.fromkeys(["--export", "--export-file"], "Jobs get the driver's variables, and `env`."),
    "--requeue": "Stepwell submits a pre-empted job again by itself.",
    **dict.fromkeys(["--job-name", "-J", "--chdir", "-D", "--wait", "-W"], _NEEDED),
    **dict.fromkeys(["--wrap", "--test-only", "--quiet", "-Q"], _NEEDED),
}


def sbatch_options(target: SlurmTarget) -> list[str]:
    """The user's own come last, so they win."""
    extra = _extra_options(target.options)
    extra = _with_gpus(extra, target.gpus) if target.gpus else extra
    partition = target.partition
    values = {
        "partition": ",".join(partition) if isinstance(partition, list) else partition,
        "account": target.account,
        "qos": target.qos,
        "constraint": target.constraint,
        "time": None if target.time is None else _time_limit(str(target.time)),
        "cpus-per-task": target.cpus and math.ceil(target.cpus),
        "mem": target.memory and f"{math.ceil(target.memory / 2**20)}M",
    }
    return [f"--{name}={value}" for name, value in values.items() if value] + extra


def batch_script(target: SlurmTarget, command: Sequence[str], first: int, is_array: bool) -> str:
    setup = [target.setup] if isinstance(target.setup, str) else target.setup
    index = f"$(({first} + SLURM_ARRAY_TASK_ID))" if is_array else first
    lines = [
        "#!/bin/bash" if setup else "#!/bin/sh",
        "set -e",
        f"export {INDEX_VARIABLE}={index}",
        *(line for text in setup for line in text.splitlines()),
        # In the shell's place, so that signals reach Python.
        f"exec {' '.join(map(_quoted, command))}",
    ]
    return "\n".join(lines) + "\n"


def _with_gpus(options: list[str], gpus: int) -> list[str]:
    """Slurm heeds only the last --gres, and the user's may name a kind of GPU."""
    for index, word in enumerate(options):
        if re.match(r"--gpus|-G", word):
            return options
        if word.startswith("--gres=") or options[index - 1 : index] == ["--gres"]:
            more = "" if re.search(r"\bgpu\b", word) else f",gpu:{gpus}"
            return [*options[:index], word + more, *options[index + 1 :]]
    return [f"--gres=gpu:{gpus}", *options]


def _quoted(word: str) -> str:
    # sbatch refuses a script that has a DOS line break.
    return shlex.quote(word).replace("\r\n", "\r''\n")


def _time_limit(written: str) -> str:
    if re.fullmatch(SLURM_TIME, written):
        return written
    return str(math.ceil(to_seconds(written, "time") / 60))


def _extra_options(
    options: list[str] | dict[str, str | int | float | bool | None] | str,
) -> list[str]:
    if isinstance(options, dict):
        words = [word for key, value in options.items() for word in _option(key, value)]
    elif isinstance(options, str):
        words = _split(options)
    else:
        words = [
            word
            for entry in options
            for word in (_split(entry) if re.match(r"-[\w-]+\s", entry) else [entry])
        ]
    for before, word in zip(["", *words], words, strict=False):
        if not word.startswith("-") and not re.fullmatch(r"-\w|--[\w-]+", before):
            raise UsageError(
                f"'{word}' in `options` isn't an option of sbatch",
                "Write each like --qos=high, or give a mapping like {qos: high}.",
            )
        name = word.partition("=")[0] if word.startswith("--") else word[:2]
        if name in _RESERVED:
            raise UsageError(f"`options` can't have {name}", _RESERVED[name])
    return words


def _option(key: str, value: object) -> list[str]:
    name = key.lstrip("-").replace("_", "-")
    flag = f"-{name}" if len(name) == 1 else f"--{name}"
    if value is False:
        return []
    if value is True or value is None or value == "":
        return [flag]
    return [flag, str(value)] if len(name) == 1 else [f"{flag}={value}"]


def _split(line: str) -> list[str]:
    try:
        return shlex.split(line)
    except ValueError:
        raise UsageError(f"`options` has an open quote in: {line}", "Close it.") from None
