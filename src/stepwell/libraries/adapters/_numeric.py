"""Pieces that the adapters of several numeric libraries share."""

from __future__ import annotations

import io
import warnings
from typing import Any, BinaryIO

from ..interface import Digester, FileFormat, LazyModule

hashing = LazyModule("blake3")

SAMPLED_ELEMENTS = 4096
POOL_WORDS = 624  # The pool of a Mersenne Twister has so many words.
ARRAY_SEEDED = 0x80000000  # This starts a pool that was made from an array of seeds.
# Parquet has a cost for each column, which in a very wide table outweighs the data.
_MAX_COLUMNS = 2000
PIECE_BYTES = 16 << 20  # A larger table is converted in pieces, so that it is in memory only once.


def sample_stride(size: int, sampled: bool) -> int:
    """Return an odd step, so that a sample doesn't keep to one column of a matrix."""
    return (size // SAMPLED_ELEMENTS | 1) if sampled else 1


def sampled_rows(table: Any, sampled: bool, digest: Digester) -> tuple[object, ...]:
    """Return the state of a table or a column that only a digest can look into."""
    found = digest(table[:: sample_stride(len(table) * 16, sampled)])
    return (len(table), found) if found else ()


class ParquetFormat(FileFormat):
    """Stores a table as Parquet, where a trial shows that it comes back the same.

    One row shows what becomes of labels and types. All rows are tried only of the columns
    whose fate depends on their values.
    """

    extension = ".parquet"

    def dump(self, table: Any, sink: BinaryIO) -> None:
        raise NotImplementedError

    def uncertain_part(self, table: Any) -> Any:
        """Return a table of the columns whose fate depends on their values, or None."""
        raise NotImplementedError

    def write(self, value: Any, sink: BinaryIO, digest: Digester) -> bool:
        try:
            with warnings.catch_warnings(action="ignore"):
                return 0 < value.shape[1] <= _MAX_COLUMNS and self._checked(value, sink, digest)
        except Exception:
            # A library is missing or refuses the table. If the disk is at fault, pickle will tell.
            return False

    def _checked(self, table: Any, sink: BinaryIO, digest: Digester) -> bool:
        part = self.uncertain_part(table)
        if not self._survives(table[:1], digest) or not (
            part is None or self._survives(part, digest)
        ):
            return False
        self.dump(table, sink)
        return True

    def _survives(self, table: Any, digest: Digester) -> bool:
        trial = io.BytesIO()
        self.dump(table, trial)
        trial.seek(0)
        before = digest(table)
        return bool(before) and before == digest(self.read(trial))
