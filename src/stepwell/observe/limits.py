"""This module says what each observer can't see, in words for `stepwell doctor`."""

from stepwell.observe.process_tree import Observer

_BOTH = [
    "Environment variables that only a library or a compiled program reads; name them in env=.",
    "A file's times, owner and permissions.",
    "The date, if it is worked out from time.time() or asked for by a library or by native "
    "code. SQL's current_date and numpy.datetime64('now') count only if project code spells them.",
    "Connections that come in to a server that the step runs, and standard input.",
    "Files in libraries' caches, such as a model in Hugging Face's; pin its revision.",
]
_OWN = {
    "kernel": [
        "Variables that a script in another language reads by a name that it computes.",
        "Setuid programs and native debuggers don't work under tracing, and io_uring is refused; "
        'a step that needs them takes observe="python".',
    ],
    "python": [
        "Files that native code opens (pyarrow, polars, DuckDB), unless their path or folder is "
        "among the step's arguments and constants.",
        "Whether native code read such a file or wrote it: if it changed, it counts as written.",
        "Connections that native code makes, unless through a well-known client or a URL among "
        "the step's arguments and constants.",
        "What child processes do, other than Python worker pools; a step that starts one runs "
        "every time, unless it has cache=True.",
        "Sizes from os.scandir's entries, if one function lists and another asks.",
    ],
}


def blind_spots(observer: Observer) -> list[str]:
    """Return a sentence for each sort of read that the observer misses."""
    return _OWN[observer] + _BOTH
