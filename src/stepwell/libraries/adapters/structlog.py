"""structlog. Its loggers are no data, and setting them up changes no result."""

from ..interface import Adapter, Traits

ADAPTER = Adapter(
    classes={
        "BoundLoggerBase": Traits(opaque="logger"),
        "BoundLoggerLazyProxy": Traits(opaque="logger"),
    },
    is_quiet=True,
    keeps_no_state=True,
    only_stamps=True,
)
