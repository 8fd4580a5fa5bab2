from stepwell.fingerprint.state.pickles import (
    dumps,  # moved
    unsendable,  # moved
)

__all__ = ["dumps", "unsendable"]
