"""OpenMP, BLAS and Rayon, which other libraries load. Variables size their thread pools."""

from ..families import BLAS_VARIABLES, OPENMP_VARIABLE
from ..interface import Adapter

_OTHER_VARIABLES = ("VECLIB_MAXIMUM_THREADS", "RAYON_NUM_THREADS")

ADAPTER = Adapter(
    pool_variables=(OPENMP_VARIABLE, *sorted(BLAS_VARIABLES), *_OTHER_VARIABLES),
    scratch_patterns=("/dev/shm/__KMP_.*",),
)
