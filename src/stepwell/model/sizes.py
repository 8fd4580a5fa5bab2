"""Amounts of memory, as people write and read them."""

import re

_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def to_bytes(text: str) -> int:
    """`16Gi`, `16GiB`, `16GB` and `16g` are all 16 x 1024^3, as memory is sold. Or ValueError."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])i?)?b?", text.strip().lower())
    if not match:
        raise ValueError(text)
    return int(float(match[1]) * 1024 ** _POWERS[match[2] or ""])


def format_bytes(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:.3g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
