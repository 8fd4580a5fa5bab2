"""spaCy. Its decorators register functions under a name."""

from ..interface import Adapter

ADAPTER = Adapter(setter_patterns=(r"spacy\..*(component|factory|registry)",))
