"""What CUDA kernels share: plans, arguments, NVRTC, the driver and, in `include`, the device code."""
