"""netCDF4. It opens its files in compiled code."""

from ..interface import Adapter, Taker

ADAPTER = Adapter(
    shows_its_files=True,
    path_takers=(Taker("netCDF4", "Dataset MFDataset"),),
)
