"""The ops in Triton, for NVIDIA GPUs."""
