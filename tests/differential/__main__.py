"""Compare generated pipelines with plain Python, and print each seed's verdict.

    cd tests
    python -m differential 0-999
    python -m differential 17 --shrink
    python -m differential 0-9 --kinds files 'writers.gzip-*' --size 1 --modes return job
    python -m differential 0 --each --kinds paths

A failure leaves its folder, with the project, each run's output and `replay.sh`.
"""

import argparse
import os
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

from differential.generator import LIBRARIES, generate, matching
from differential.modes import MODES, Trial
from differential.parts import KINDS
from differential.shrinking import shrink


def seeds(text):
    first, _, last = text.partition("-")
    return range(int(first), int(last or first) + 1)


def kind(text):
    if not matching(text):
        raise argparse.ArgumentTypeError(f"no part matches {text}; the kinds are {' '.join(KINDS)}")
    return text


def arguments():
    parser = argparse.ArgumentParser(
        "python -m differential",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("seeds", nargs="+", type=seeds, help="such as 7 or 0-999")
    add(
        "--kinds", nargs="+", type=kind, default=KINDS, help=f"globs of parts, or {' '.join(KINDS)}"
    )
    add("--each", action="store_true", help="try every part of these kinds alone")
    add("--size", type=int, help="parts in a pipeline; by default 2 or 3")
    add("--library", choices=LIBRARIES, help="by default one in five has a library")
    add("--modes", nargs="+", choices=MODES, help="by default seven, and one of the others")
    add("--shrink", action="store_true", help="reduce each failure to its fewest parts")
    add("--bin", type=Path, default=Path(sys.executable).parent, help="has python and stepwell")
    add("--keep", action="store_true", help="leave the folders of those that pass too")
    return parser.parse_args()


def projects(options):
    """Yield a name and a project for all that the options ask for."""
    parts = [part for pattern in options.kinds for part in matching(pattern)]
    for seed in sorted(set().union(*options.seeds)):
        if not options.each:
            yield str(seed), generate(seed, options.kinds, options.size, options.library)
            continue
        for number, part in enumerate(parts):
            if options.library in (None, part.library):
                yield f"{seed}-{part.name}", generate(seed * 10_000 + number, [part.name], 1)


def main():
    options = arguments()
    scratch = Path(tempfile.mkdtemp(prefix="differential-"))
    verdicts = Counter()
    for name, project in projects(options):
        trial = Trial(project, scratch / name, options.bin.absolute())
        found = trial.run(options.modes)
        verdict = "FAILED" if found else "passed" if trial.passed else "refused"
        verdicts[verdict] += 1
        if found and options.shrink:
            trial, found = shrink(trial, found[0])
        print(f"seed {name} {verdict}:", ", ".join(each.part.name for each in trial.project.parts))
        for line in [*found, f"sh {trial.folder}/replay.sh"] if found or options.keep else []:
            print(f"  {line}")
        sys.stdout.flush()
        if not found and not options.keep:
            shutil.rmtree(trial.folder)
    print(
        f"{verdicts['FAILED']} of {verdicts.total()} failed, and {verdicts['refused']} were rightly"
        f" refused. Each took {sum(os.times()[:4]) / verdicts.total():.1f} s of CPU."
    )
    if not verdicts["FAILED"] and not options.keep:
        shutil.rmtree(scratch)
    return bool(verdicts["FAILED"])


sys.exit(main())
