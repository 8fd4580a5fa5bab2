"""Listing a bucket at the cost of what matches, not of what it holds."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, dropwhile, takewhile
from typing import TYPE_CHECKING, NamedTuple

import obstore

from stepwell.filesystems.address import check_key
from stepwell.filesystems.clouds.cloud import Entry, Page, version_of
from stepwell.filesystems.concurrency import concurrently
from stepwell.filesystems.objects import Objects
from stepwell.filesystems.patterns import Position

if TYPE_CHECKING:
    from obstore import ObjectMeta
    from obstore.store import ObjectStore


class _Request(NamedTuple):
    folder: str  # empty, or ending in a slash
    stem: str
    position: Position


def find(objects: Objects, folder: str, start: Position) -> list[Entry]:
    """The matching files beneath a folder, sorted by key. One round of requests for each level."""
    found: list[Entry] = []
    requests = list(_requests(folder, start))
    while requests:
        answers = concurrently(partial(_visit, objects), requests)
        found += (entry for files, _ in answers for entry in files)
        requests = [request for _, deeper in answers for request in deeper]
    for entry in found:
        check_key(objects.session.address, entry.key)
    return sorted(found)


def starting_with(
    objects: Objects, folder: str, starts: Sequence[str], wanted: Callable[[str], object]
) -> list[Entry]:
    """The wanted files beneath a folder, sorted by key. The server sees to the starts."""

    def visit(start: str) -> list[Entry]:
        files = (file for page in pages(objects, folder + start, deep=True) for file in page.files)
        return [file for file in files if wanted(file.key[len(folder) :])]

    widest = [a for a in set(starts) if not any(a != b and a.startswith(b) for b in starts)]
    found = sorted(chain.from_iterable(concurrently(visit, widest)))
    for entry in found:
        check_key(objects.session.address, entry.key)
    return found


def pages(objects: Objects, prefix: str, *, deep: bool) -> Iterator[Page]:
    """All keys that start with `prefix`. Unless `deep`, subfolders stand for what they hold."""
    session = objects.session
    marker = ""
    if prefix.encode(errors="ignore").decode() != prefix:
        return  # keys are UTF-8, so none starts with undecodable bytes
    with session.explained("list", prefix):
        while True:
            if lister := session.cloud.lister:
                page = session.retries.call(partial(lister, prefix, deep, marker))
            else:
                page = _page_through_obstore(objects, prefix, deep)
            # A key that ends in a slash is the marker of a folder.
            yield page._replace(files=[file for file in page.files if not file.key.endswith("/")])
            marker = page.marker
            if not marker:
                return


def _requests(folder: str, position: Position) -> Iterator[_Request]:
    names = position.only_subfolders()
    if names is None:
        stems = position.stems()
        if "." in stems or ".." in stems:  # MinIO and obstore would take these for whole names
            stems = [""]
        yield from (_Request(folder, stem, position) for stem in stems)
    for name in names or ():
        if inside := position.enter(name):
            yield from _requests(f"{folder}{name}/", inside)


def _visit(objects: Objects, request: _Request) -> tuple[list[Entry], list[_Request]]:
    folder, stem, position = request
    files: list[Entry] = []
    subfolders: set[str] = set()  # a server may repeat one on the next page
    for page in pages(objects, folder + stem, deep=position.is_unbounded()):
        files += (file for file in page.files if position.takes(file.key[len(folder) :]))
        subfolders.update(page.folders)
    deeper: list[_Request] = []
    for subfolder in subfolders - {folder}:
        if inside := position.enter(subfolder[len(folder) : -1]):
            deeper += _requests(subfolder, inside)
    return files, deeper


def _page_through_obstore(objects: Objects, prefix: str, deep: bool) -> Page:
    """obstore's prefixes are whole folders, so for part of a name start there and stop early."""
    folder, _, stem = prefix.rpartition("/")
    if folder:
        check_key(objects.session.address, folder)

    def ask(store: "ObjectStore") -> tuple[list["ObjectMeta"], list[str]]:
        if not deep and not stem:
            level = obstore.list_with_delimiter(store, folder or None)
            return list(level["objects"]), [f"{name}/" for name in level["common_prefixes"]]
        listing = obstore.list(store, folder or None, offset=prefix if stem else None, chunk_size=1)
        # Some servers ignore the offset.
        items = dropwhile(lambda item: item["path"] < prefix, chain.from_iterable(listing))
        return list(takewhile(lambda item: item["path"].startswith(prefix), items)), []

    items, folders = objects.session.call(ask)
    entries = {Entry(item["path"], item["size"], version_of(item["e_tag"])) for item in items}
    if not deep:
        nested = {entry for entry in entries if "/" in entry.key[len(prefix) :]}
        folders += {entry.key[: entry.key.index("/", len(prefix)) + 1] for entry in nested}
        entries -= nested
    # obstore shows a folder's marker as an empty file, and an offset skips the key equal to it.
    unsure = {entry.key for entry in entries if entry.size == 0}
    unsure |= {prefix} if stem else set()
    files = {entry for entry in entries if entry.key not in unsure}
    files.update(filter(None, concurrently(objects.stat, list(unsure))))
    return Page(
        [file for file in files if file.key.startswith(prefix)],
        [name for name in folders if name.startswith(prefix)],
    )
