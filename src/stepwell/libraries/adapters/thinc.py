"""Thinc. Its decorators register functions under a name."""

from ..interface import Adapter

ADAPTER = Adapter(setter_patterns=(r"thinc\..*(component|factory|registry)",))
