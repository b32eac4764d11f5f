"""The ops' kernels for NVIDIA GPUs, in Triton."""
