"""Jupyter's kernel. Its threads only talk to the notebook, which a step never does."""

from ..interface import Adapter

ADAPTER = Adapter(
    has_harmless_threads=True,
    harmless_thread_names=("IOPub", "Shell channel", "Control"),
    only_stamps=True,
)
