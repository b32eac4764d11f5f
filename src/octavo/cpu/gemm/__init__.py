"""GEMM microkernels for floats, quantised weights and a quantised KV cache, and their operands' layouts."""
