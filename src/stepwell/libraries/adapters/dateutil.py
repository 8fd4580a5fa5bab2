"""dateutil. Its parser always asks for today's date, and uses it for what a text leaves out."""

from collections.abc import Iterator
from typing import Any

from ..interface import Adapter, LazyModule, Taker

datetime = LazyModule("datetime")


def _filled_in(_parser: object, parsed: Any, default: Any) -> Iterator[str]:
    if None in (parsed.year, parsed.month, parsed.day) and default.date() == datetime.date.today():
        yield "parse"


ADAPTER = Adapter(
    keeps_no_state=True,
    stamping_modules=("dateutil.parser",),
    clock_takers=(Taker("dateutil.parser._parser", "_build_naive", "parser", _filled_in),),
)
