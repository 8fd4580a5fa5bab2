"""What a user asks of a run."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from stepwell.model.records import Invocation, RunRecord


class Request(Struct, frozen=True):
    params: Mapping[str, object] = {}
    labels: Mapping[str, str] = {}
    experiment: str | None = None
    no_cache: bool = False
    refresh: Sequence[str] = ()
    until: str | None = None
    jobs: int | None = None
    launch: Invocation | None = None  # if it comes from the command line
    resumes: RunRecord | None = None
    parent: str = ""  # the run whose step has called `sw.run`
    checked: bool = True  # for its targets, data and mirrors; not if it is only drawn or exported
