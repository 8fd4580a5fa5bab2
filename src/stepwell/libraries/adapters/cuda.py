"""NVIDIA's CUDA and NCCL, which other libraries load. They cache kernels and share memory."""

from ..interface import Adapter

ADAPTER = Adapter(caches=(("HOME", ".nv/"),), scratch_patterns=(r"/dev/shm/(nccl-|cuda\.).*",))
