"""Keeping secrets out of the paths that a result records as read.

A step may ask whether a URL with a password exists as a file, or name a cache after a token.
"""

import os
import re

from stepwell.model import secrecy
from stepwell.model.reads import ABSENT, Read, Uncheckable
from stepwell.model.urls import credential_spans
from stepwell.observe.footprint import KINDS, FileState

_ON_PATHS = KINDS - {"env", "program"}


def hide_secrets(
    reads: set[Read], uncheckable: set[Uncheckable], around: FileState, secrets: list[str]
) -> None:
    """Put a listing of its folder in the place of each such read, or else call it uncheckable."""

    def is_secret(text: str) -> bool:
        # A URL that is taken for a path loses one of its slashes.
        as_url = re.sub(":/+", "://", text)
        return secrecy.holds_known(text, secrets) or bool(credential_spans(as_url))

    paths = [read for read in reads if read.kind in _ON_PATHS]
    if not paths or not is_secret("\n".join(read.subject for read in paths)):
        return
    for read in (each for each in paths if is_secret(each.subject)):
        reads.remove(read)
        entry = read.subject
        while is_secret(folder := os.path.dirname(entry) or "."):
            entry = folder
        if (read.kind, read.subject) == ("path", entry) or around.state("path", entry) == ABSENT:
            reads.add(Read("listing", folder, around.state("listing", folder)))
        else:
            uncheckable.add(Uncheckable("path", os.path.join(folder, secrecy.BLANK)))
