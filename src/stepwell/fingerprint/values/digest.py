"""A digest of any value: the same in every process, and different if a step could tell."""

from collections.abc import Callable, Collection, Sequence

from msgspec import Struct

from stepwell.fingerprint.values.parts import Survey
from stepwell.fingerprint.values.walk import Walk


class ValueDigest(Struct, frozen=True):
    digest: str
    # Classes and functions, but for Python's and Stepwell's. The digest has only the names of
    # those that can be imported, so their code is for the caller to count.
    definitions: tuple[object, ...]
    modules: frozenset[str]
    contains_root: bool
    contains_secret: bool


def digest_value(
    value: object,
    *,
    root: str,
    substitute: Callable[[object], str | None] | None = None,
    secrets: Collection[str] = (),
    stored: bool = False,
) -> ValueDigest:
    """Digest a value whole, or raise UnhashableError.

    Paths count relative to `root`. `substitute` is asked about everything but builtin scalars and
    containers, and may give a text to stand in for it. `stored` says that steps will only ever get
    an unpickled copy, so that state which pickling leaves behind doesn't count.
    """
    survey = Survey(root, secrets, stored)
    digest = Walk(survey, substitute).digest(value)
    return ValueDigest(
        digest=digest.hex(),
        definitions=tuple(survey.definitions.values()),
        modules=frozenset(survey.modules),
        contains_root=survey.text.contains_root,
        contains_secret=survey.text.contains_secret,
    )


def digest_links(
    members: Sequence[object], common: int, *, root: str, substitute: Callable[[object], str | None]
) -> list[str]:
    """For each member, a digest of which objects it has from the first `common` members."""
    walk = Walk(Survey(root, (), True), substitute)
    digests = [*map(walk.digest, members[:common]), *map(walk.digest_aside, members[common:])]
    return [digest.hex() for digest in digests]
