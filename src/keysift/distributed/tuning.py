"""The numbers that decide only the speed of partitioning. Those for the GPU were tuned on an NVIDIA H200."""

from typing import Final

THREADS = 256
ITEMS: Final = 8
CPU_AHEAD = 16
