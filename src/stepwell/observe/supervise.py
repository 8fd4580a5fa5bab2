"""This module has moved."""

from stepwell.observe.process_tree import ENDINGS, Observer, choose_observer, supervise  # moved

__all__ = ["ENDINGS", "Observer", "choose_observer", "supervise"]
is_nested = False
__import__("sys").modules[__name__] = __import__("sys").modules[supervise.__module__]
