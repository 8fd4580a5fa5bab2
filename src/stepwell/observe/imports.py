"""This module has moved."""

from stepwell.reuse.imports import ImportReads, record_import_reads  # moved

__all__ = ["ImportReads", "record_import_reads"]
