"""A value as the store and the workers know it: a tree whose leaves are stored objects."""

from collections.abc import Iterator

from msgspec import Struct

# Codecs with a meaning of their own. Any other names a format in store/encoding/codecs.py.
JSON = "json"
LIST = "list"
TUPLE = "tuple"
DICT = "dict"
FILE = "file"
DIR = "dir"
EMPTY_FOLDER = "empty-folder"
MANIFEST = "manifest"  # an object that holds the real Value, which was too large to embed
HELD = "held"  # can't be serialised, so tasks inherit it by forking
REFERENCE = "reference"  # another node's result, until the run reaches it
SOURCE_FILE = "source-file"  # a location, until the run reaches it
SOURCE_DIR = "source-dir"
ARGUMENT = "argument"  # a file or folder that a task hands on, by its place among the arguments
# One of several arguments that share objects. Its part holds them all, and `path` leads to it.
LINKED = "linked"
# A value with plain paths. Its first part has them as tokens, and the others are where they lead.
PATHS = "paths"
IN_PROJECT = "in-project"  # where such a path leads: to the `place` in the reader's own checkout

# ("item", key), ("field", name), or ("view", "pairs" | "failed") on a map.
Selector = tuple[str, int | str | list[int | None]]


class Value(Struct, omit_defaults=True):
    codec: str
    digest: str = ""  # of the content, with all its parts
    own: str = ""  # of the content without its parts
    summary: str = ""
    text: str = ""  # small JSON
    blob: bytes = b""  # a small encoded value
    object: str = ""  # the stored object that holds anything larger
    size: int = 0
    parts: list["Value"] = []
    keys: list[str] = []  # a dict's keys, a folder's relative paths, or the tokens of paths
    shown: str = ""  # JSON for reports, where the value isn't JSON itself
    definitions: list[tuple[str, str]] = []  # project classes and functions in it, parts included
    modules: list[str] = []  # libraries whose types are in it, parts included
    texts: list[str] = []  # the paths in it, for the observer that can't see native reads
    generators: list[str] = []  # digests of the random generators in it, parts included
    unhashable: str = ""  # why it has no true digest
    name: str = ""
    location: str = ""  # a file outside the store; for a reference, the node
    origin: str = ""  # where the user has a file that was copied to the store for a job
    version: str = ""  # of that file: an ETag, or a local file's size, times and inode
    place: str = ""  # where a file or folder lay before it was stored; not part of the digest
    executable: bool = False
    private: bool = False  # a file that only its owner may read
    path: list[Selector] = []
    link: str = ""  # equal for the linked values of one group; the digest has its number instead

    @property
    def where(self) -> str:
        """The path or URL by which the user knows a file or folder."""
        return self.origin or self.location or self.place

    def walk(self) -> Iterator["Value"]:
        yield self
        for part in self.parts:
            yield from part.walk()

    def data(self) -> Iterator["Value"]:
        """The files and folders in the value, without looking inside the folders."""
        if self.codec in (FILE, DIR):
            yield self
        else:
            for part in self.parts[:1] if self.codec == PATHS else self.parts:
                yield from part.data()
