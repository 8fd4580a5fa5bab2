"""h5py. Its objects are views of a file, whose index it writes on closing."""

from typing import Any

from ..interface import Adapter, Taker, Traits


def _written(file: Any) -> Any:
    return file and file.mode != "r" and (file.filename, file.id.get_filesize())


ADAPTER = Adapter(
    classes={"HLObject": Traits(opaque="file handle"), "File": Traits(written=_written)},
    probed_suffixes=(".h5", ".h5ad", ".hdf", ".hdf5", ".nc"),
    keeps_no_state=True,
    only_stamps=True,
    shows_its_files=True,
    variables=("HDF5_*",),
    path_takers=(Taker("h5py._hl.files", "make_fid"),),
)
