"""PyYAML. It keeps the representers and constructors that are added to it."""

from ..interface import Adapter

_LOADERS = "yaml.CFullLoader yaml.CSafeLoader yaml.FullLoader yaml.Loader yaml.SafeLoader"

ADAPTER = Adapter(
    keeps_no_state=True,
    setter_patterns=(r"yaml\.(.*\.)?add_",),
    shows_its_files=True,
    parsers=((f"yaml.full_load yaml.load yaml.safe_load {_LOADERS}", "yaml.safe_load"),),
)
