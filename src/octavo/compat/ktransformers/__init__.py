"""Stands in for KTransformers' modules `cpuinfer_ext` and `kt_kernel_ext`."""

from octavo.compat.ktransformers import kvcache, linear, mlp, moe
from octavo.compat.ktransformers.tasks import CPUInfer

__all__ = ["CPUInfer", "kvcache", "linear", "mlp", "moe"]
