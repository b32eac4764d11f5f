"""What runs kernels: the compile cache, launches, the thread pool and memory."""
