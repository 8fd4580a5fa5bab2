# ruff: noqa: I001
from stepwell.filesystems.remote import files_under as files_under  # moved
from stepwell.filesystems.paths import inside as inside  # moved
from stepwell.filesystems.remote import mirror as mirror  # moved
from stepwell.filesystems.remote import missing as missing  # moved
