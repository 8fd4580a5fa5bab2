"""YAML that means the same in version 1.1, which the platforms read, and in 1.2."""

import io
import re
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.representer import SafeRepresenter

_TAG = "tag:yaml.org,2002:"
_PLAIN = r"(?!(?i:y|n|yes|no|on|off|true|false|null)$)(--|\$)?[A-Za-z_][\w./@%=,+-]*"


class _Representer(SafeRepresenter):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def text(self, text: str) -> Any:
        is_block = "\n" in text and text.isascii() and text.replace("\n", "").isprintable()
        style = "|" if is_block else None if re.fullmatch(_PLAIN, text, re.ASCII) else '"'
        return self.represent_scalar(f"{_TAG}str", text, style=style)

    def number(self, number: float) -> Any:
        return self.represent_scalar(f"{_TAG}float", re.sub(r"^(-?\d+)e", r"\1.0e", repr(number)))


_Representer.add_representer(str, _Representer.text)
_Representer.add_representer(float, _Representer.number)


def yaml_text(*documents: object) -> str:
    writer = YAML(typ="safe", pure=True)
    writer.Representer, writer.default_flow_style, writer.width = _Representer, False, 1 << 20
    writer.allow_unicode = False  # The SDKs read the file in the locale's encoding.
    writer.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    writer.dump_all(documents, stream := io.StringIO())
    return stream.getvalue()
