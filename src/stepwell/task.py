"""An exported pipeline's tasks start `python -m stepwell.task VERSION ARGUMENT...`.

The first argument keeps its meaning in every release, so any two can tell that they differ.
"""

import sys

from stepwell.model.errors import StepwellError, UsageError
from stepwell.model.version import __version__


def main(version: str, *argv: str) -> int:
    try:
        if version != __version__:
            raise UsageError(
                f"this image has Stepwell {__version__}, "
                f"and the pipeline was exported with Stepwell {version}",
                "Use the same version in both places, and export again.",
            )
        from stepwell.integrations.exports.runtime.bootstrap import bootstrapped

        with bootstrapped(argv) as (spec, args, root):
            from stepwell.integrations.exports.runtime.work import work

            return work(spec, args, root)
    except StepwellError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
