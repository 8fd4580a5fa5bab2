"""The driver, the tasks and the store know a value as a tree whose leaves hold encoded data.

Each node is a `Value`, and its `codec` says which kind it is. All kinds share one struct, because
that struct is the stored format. So make a node with a named constructor, here or in
`store.trees`, and read it through the properties of its kind.
"""

from collections.abc import Iterable, Iterator

from msgspec import Struct

from stepwell.model.urls import is_url

# These kinds hold content. A codec that isn't listed in this module names an encoding.
JSON = "json"  # Plain data lies in `text`, or in an `object` if it is large.
LIST = "list"
TUPLE = "tuple"
DICT = "dict"
FILE = "file"  # The content lies in an `object`, or outside the store at its `location`.
DIR = "dir"
EMPTY_FOLDER = "empty-folder"  # It is an entry of a DIR.
CONTAINERS = (LIST, TUPLE, DICT)

# These kinds wrap another value.
MANIFEST = "manifest"  # Its `object` holds the real Value, which was too large to embed.
LINKED = "linked"  # It shares objects with other arguments. Its one part holds them all.
PATHS = "paths"  # Its first part has tokens for plain paths, and the others are where those lead.
IN_PROJECT = "in-project"  # Such a path leads to this `place` in the reader's own checkout.

# These kinds stand for something else until a later stage of the run replaces them.
REFERENCE = "reference"  # It stands for the result of another node.
SOURCE_FILE = "source-file"  # It names a file that nobody has looked at yet.
SOURCE_DIR = "source-dir"
ARGUMENT = "argument"  # It stands for a file or folder that a task got and hands on.
HELD = "held"  # It stands for an object that can't be serialised, which tasks inherit by forking.

# A selector picks a part: ("item", key), ("field", name), or ("view", "pairs" | "failed") of a map.
Selector = tuple[str, int | str | list[int | None]]


class Value(Struct, omit_defaults=True):
    """One node of a value's tree. It lets Stepwell compare, show and move data without loading it.

    The names and the order of the fields are part of the store's format.
    """

    codec: str  # This is one of the kinds above, or the encoding of a leaf.
    digest: str = ""  # It covers the content with all its parts.
    own: str = ""  # This digest leaves the parts out. A remote file's covers only its version.
    summary: str = ""  # A few words describe the value to people.
    text: str = ""  # Small JSON is embedded here.
    blob: bytes = b""  # A small encoded leaf is embedded here.
    object: str = ""  # Anything larger lies in the stored object with this digest.
    size: int = 0  # It counts the bytes of the object or the file. See also `held_index`.
    parts: list["Value"] = []
    keys: list[str] = []  # They label the parts: a dict's keys, a folder's paths, or path tokens.
    shown: str = ""  # Reports show this JSON where the value isn't JSON itself.
    definitions: list[tuple[str, str]] = []  # The tree holds these project classes and functions.
    modules: list[str] = []  # The tree holds types of these libraries.
    texts: list[str] = []  # It holds these paths, which count as read if native reads are unseen.
    generators: list[str] = []  # The tree holds random generators with these digests.
    unhashable: str = ""  # If the digest is only a random number, this says why.
    name: str = ""  # This is the name of a file or folder, or the number of a linked group.
    location: str = ""  # Data outside the store has this path or URL. See also `node` and `slot`.
    origin: str = ""  # The user has the data here, if it was copied to the store for a job.
    version: str = ""  # An outside file had this ETag, or this size, these times and this inode.
    place: str = ""  # The data lay here before it was stored. The digest doesn't cover this.
    executable: bool = False
    private: bool = False  # Only the file's owner may read it.
    path: list[Selector] = []  # They lead into a referenced result, or into a linked group.
    link: str = ""  # The linked values of one group have the same text here.

    @classmethod
    def reference(cls, node: str, path: Iterable[Selector] = ()) -> "Value":
        """Stand for the result of a node, or for the part of it that `path` selects."""
        return cls(REFERENCE, location=node, path=list(path))

    @classmethod
    def stored_file(
        cls, digest: str, size: int = 0, executable: bool = False, private: bool = False
    ) -> "Value":
        """Describe a file that is known only by its object, so that it can be copied out."""
        return cls(FILE, object=digest, size=size, executable=executable, private=private)

    @classmethod
    def source(cls, location: str, is_folder: bool, place: str = "", digest: str = "") -> "Value":
        """Stand for the file or folder at a path or URL, without looking at it."""
        return cls(SOURCE_DIR if is_folder else SOURCE_FILE, digest, location=location, place=place)

    @classmethod
    def argument(cls, slot: str, place: str = "") -> "Value":
        """Stand for the file or folder that a task got in this slot of its arguments."""
        return cls(ARGUMENT, location=slot, place=place)

    @classmethod
    def held(cls, index: int, digest: str, summary: str, unhashable: str) -> "Value":
        """Stand for the object at this index among those that the loaded pipeline holds."""
        return cls(HELD, digest, summary=summary, size=index, unhashable=unhashable)

    @property
    def node(self) -> str:
        """The id of the node that a REFERENCE stands for."""
        assert self.codec == REFERENCE
        return self.location

    @node.setter
    def node(self, node: str) -> None:
        assert self.codec == REFERENCE
        self.location = node

    @property
    def slot(self) -> str:
        """The key of an ARGUMENT among the files and folders that its task got."""
        assert self.codec == ARGUMENT
        return self.location

    @property
    def held_index(self) -> int:
        """The index of a HELD object among those that the loaded pipeline holds."""
        assert self.codec == HELD
        return self.size

    @property
    def is_data(self) -> bool:
        """Whether it is a file or a folder."""
        return self.codec in (FILE, DIR)

    @property
    def is_source(self) -> bool:
        """Whether it names a file or a folder that nobody has looked at yet."""
        return self.codec in (SOURCE_FILE, SOURCE_DIR)

    @property
    def url(self) -> str:
        """The URL of data in a bucket or on a server. Other data has none."""
        return self.location if is_url(self.location) else ""

    @property
    def local_path(self) -> str:
        """The path of data on this machine. Remote data and stored data have none."""
        return "" if is_url(self.location) else self.location

    @property
    def where(self) -> str:
        """The path or URL by which the user knows a file or folder."""
        return self.origin or self.location or self.place

    @property
    def embedded(self) -> bytes:
        """The bytes of a leaf that is too small to have an object."""
        return self.text.encode() or self.blob

    def entries(self) -> Iterator[tuple[str, "Value"]]:
        """Yield each key of a dict, or each relative path of a folder, with its part."""
        return zip(self.keys, self.parts, strict=True)

    def walk(self) -> Iterator["Value"]:
        """Yield this node and all the nodes below it."""
        yield self
        for part in self.parts:
            yield from part.walk()

    def data(self) -> Iterator["Value"]:
        """Yield the files and folders in the value, without looking inside the folders."""
        if self.codec in (FILE, DIR):
            yield self
        else:
            for part in self.parts[:1] if self.codec == PATHS else self.parts:
                yield from part.data()
