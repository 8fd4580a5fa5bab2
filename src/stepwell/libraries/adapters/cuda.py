"""NVIDIA's CUDA and NCCL, which other libraries load. They cache kernels and share memory."""

from ..interface import Adapter

ADAPTER = Adapter(
    caches=(("HOME", ".nv/"),),
    scratch_patterns=(
        r"/dev/shm/(nccl-|cuda[._]).*",
        # The driver looks at these as it starts, and a driver is a part of the platform.
        r".*/nvidia-application-profiles-.*|/usr/bin/nvidia-modprobe",
    ),
)
