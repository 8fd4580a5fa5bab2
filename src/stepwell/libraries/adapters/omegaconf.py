"""OmegaConf, which Hydra's configs are made of. Each node keeps the whole config as its parent."""

import re
from collections.abc import Iterator
from functools import reduce
from typing import Any

from ..interface import Adapter, Entries, Taker, Traits


def _resolved(node: Any, seen: tuple[int, ...] = ()) -> object:
    """Give a node's plain value. A resolver such as `${now:}` may give anything."""
    raw = node._value()
    if isinstance(raw, dict):
        return {key: _resolved(each, seen) for key, each in raw.items()}
    if isinstance(raw, list):
        return [_resolved(each, seen) for each in raw]
    if not node._is_interpolation():
        return raw
    if id(node) in seen or not re.fullmatch(r"([^$]|\$\{\w[\w.]*\})*", raw):
        raise LookupError(raw)
    root, keys = node._get_root(), re.findall(r"\$\{(.*?)\}", raw)
    return raw, [_resolved(reduce(_child, e.split("."), root), (*seen, id(node))) for e in keys]


def _child(config: Any, key: Any) -> Any:
    content = config._value()
    if not isinstance(content, dict):
        raise LookupError(key)
    return content[key]


def _take(config: Any, key: Any, is_attribute: bool) -> object:
    if is_attribute and hasattr(type(config), key):
        raise LookupError(key)
    if isinstance(content := config._value(), dict) and key not in content:
        return "absent", config._get_flag("struct")
    node = _child(config, key)
    return node if isinstance(node._value(), dict) else _resolved(node)


def _dates(config: Any, key: Any, node: Any, inter_type: str, **_: object) -> Iterator[str]:
    """Yield Hydra's resolver for the date, unless it is in Hydra's own settings."""
    if inter_type == "now" and not str(config._get_full_key(key)).startswith("hydra."):
        yield "${now:}"


ADAPTER = Adapter(
    classes={"DictConfig": Traits(entries=Entries(_take, _resolved))},
    variable_relays=("omegaconf",),
    clock_takers=(Taker("omegaconf.base", "_evaluate_custom_resolver", "Container", _dates),),
    file_parsers=("omegaconf.OmegaConf.load",),
    keeps_no_state=True,
    setter_patterns=(r"omegaconf\..*_resolvers?$",),
)
