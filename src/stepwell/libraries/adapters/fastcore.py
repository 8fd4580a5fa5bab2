"""fastcore. Its decorators add methods to other classes."""

from ..interface import Adapter

ADAPTER = Adapter(setter_patterns=(r"fastcore\..*patch",))
