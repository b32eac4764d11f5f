"""Kernels for CPUs, and the functions that turn an op's checked arguments into their launches.

`simd` is the language that the kernels are written in, and `runtime` runs them. Each other package is one subsystem.
"""
