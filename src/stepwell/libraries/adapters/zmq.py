"""ZeroMQ. It has a thread in the background from the moment that it has a context."""

from ..interface import Adapter

ADAPTER = Adapter(
    connects_natively=True,
    has_harmless_threads=True,
    harmless_native_threads=("ZMQbg/",),
)
