"""MPI for Python. Open MPI keeps a folder and shared memory for each launch."""

from ..interface import Adapter

ADAPTER = Adapter(
    scratch_patterns=(
        r"/(var/)?tmp/(ompi|prte|prterun|pmix)[.-][^/]+(/.*)?",
        r"/dev/shm/(sm|vader)_segment\..*",
    ),
)
