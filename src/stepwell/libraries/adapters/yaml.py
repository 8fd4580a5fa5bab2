"""PyYAML. It keeps the representers and constructors that are added to it."""

from ..interface import Adapter

ADAPTER = Adapter(
    keeps_no_state=True,
    setter_patterns=(r"yaml\.(.*\.)?add_",),
    shows_its_files=True,
    parsers=(("yaml.full_load yaml.load yaml.safe_load", "yaml.safe_load"),),
)
