"""fsspec. Even to test whether a file exists, it copies all that a stat call has found."""

from ..interface import Adapter

ADAPTER = Adapter(
    timeless_functions=(
        *("exists", "lexists", "isfile", "isdir", "size", "sizes", "du", "expand_path"),
        *("ls", "find", "glob", "walk", "open", "open_files", "get_fs_token_paths", "url_to_fs"),
        *("__enter__", "cat", "cat_file", "read_bytes", "read_text", "copy", "cp", "get", "put"),
        *("mv", "rm", "mkdir", "makedirs", "mkdirs", "__getitem__", "__contains__", "__iter__"),
    ),
    keeps_no_state=True,
    caches_files=True,
)
