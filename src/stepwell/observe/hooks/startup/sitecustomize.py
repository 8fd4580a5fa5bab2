"""The Python children of a step find this through PYTHONPATH, and it starts the hooks in them."""

import os
import sys


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if entry != here]
    setting = os.environ.get("STEPWELL_WATCH")
    try:
        if setting not in (None, "", "muted") and sys.version_info >= (3, 10):
            # This interpreter may lack Stepwell, so an empty package leads to the hooks by path.
            package = type(sys)("_stepwell")
            package.__path__ = [os.path.dirname(os.path.dirname(os.path.dirname(here)))]
            sys.modules[package.__name__] = package
            __import__("_stepwell.observe.hooks.install", fromlist=["start_child"]).start_child()
    except OSError:
        pass  # The step is over, and its journal is gone.
    finally:
        os.access("/proc/stepwell/unmute", os.F_OK)  # The tracer ignores start-up until now.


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
