"""Found through PYTHONPATH by the Python children of a step, whatever their version."""

import os
import sys


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if entry != here]
    setting = os.environ.get("STEPWELL_WATCH")
    try:
        if setting and sys.version_info >= (3, 10):
            # By path, since this interpreter may lack Stepwell, and importing all of it is slow.
            package = type(sys)("_stepwell_hooks")
            package.__path__ = [os.path.dirname(here)]
            sys.modules[package.__name__] = package
            __import__("_stepwell_hooks.child", fromlist=["start"]).start()
    except OSError:
        pass  # the step is over, and its journal is gone
    finally:
        os.access("/proc/stepwell/unmute", os.F_OK)  # the tracer ignores start-up until now


def _chain() -> None:
    """Run the `sitecustomize` that this one hides, if there is one."""
    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)


_start()
_chain()
