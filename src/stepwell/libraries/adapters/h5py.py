"""h5py. Its objects are views of a file, whose index it writes on closing."""

import os
from collections.abc import Iterator
from typing import Any

from ..interface import Adapter, LazyModule, Taker, Traits

h5py = LazyModule("h5py")


def _written(file: Any) -> Any:
    return file and file.mode != "r" and (file.filename, file.id.get_filesize())


def _files_behind(_dataset: object, bind: Any, **_: object) -> Iterator[str]:
    """Yield the other files that hold a dataset's rows, through a link or as a virtual dataset."""
    home = os.fsdecode(h5py.h5f.get_name(bind))
    if h5py.h5i.get_file_id(bind).get_intent() == h5py.h5f.ACC_RDONLY:
        yield home
    layout = bind.get_create_plist()
    for number in range(
        layout.get_virtual_count() if layout.get_layout() == h5py.h5d.VIRTUAL else 0
    ):
        if (name := layout.get_virtual_filename(number)) != ".":
            yield from (name, os.path.join(os.path.dirname(home), name))


ADAPTER = Adapter(
    classes={"HLObject": Traits(opaque="file handle"), "File": Traits(written=_written)},
    probed_suffixes=(".h5", ".h5ad", ".hdf", ".hdf5", ".nc"),
    keeps_no_state=True,
    only_stamps=True,
    shows_its_files=True,
    variables=("HDF5_*",),
    path_takers=(
        Taker("h5py._hl.files", "make_fid"),
        Taker("h5py._hl.dataset", "__init__", "Dataset", _files_behind),
    ),
)
