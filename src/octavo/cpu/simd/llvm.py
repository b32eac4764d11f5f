"""LLVM: from IR to machine code, and from machine code to an address.

LLVM is slow to import, so this module is imported on first use.
"""

import ctypes
import itertools
from collections.abc import Sequence
from functools import cache

from llvmlite import binding
from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

from octavo.cpu.simd.target import Target

ENTRY = "octavo_kernel"  # the one symbol that a kernel's object code exports

binding.initialize_all_targets()
binding.initialize_all_asmprinters()
_library_numbers = itertools.count()


def host_architecture() -> str:
    return binding.get_process_triple().partition("-")[0].replace("arm64", "aarch64")


def host_features() -> set[str]:
    """The extensions that this CPU has, by LLVM's names."""
    # LLVM does not look for Arm's dot instructions, but NumPy does.
    features = {**binding.get_host_cpu_features(), "dotprod": __cpu_features__.get("ASIMDDP")}
    return {name for name, present in features.items() if present}


def host_cpu() -> str:
    return binding.get_host_cpu_name()


def triple(target: Target) -> str:
    """LLVM's triple for the target: this process's own, unless the target is of another architecture."""
    foreign = target.architecture not in ("", host_architecture())
    return f"{target.architecture}-unknown-linux-gnu" if foreign else binding.get_process_triple()


def _machine(target: Target) -> binding.TargetMachine:
    features = ",".join(f"+{feature}" for feature in (*target.features, *target.tuning))
    return binding.Target.from_triple(triple(target)).create_target_machine(
        cpu=target.cpu, features=features, opt=3, reloc="pic", codemodel="small"
    )


def optimise(modules: Sequence[binding.ModuleRef], target: Target) -> binding.ModuleRef:
    """Link `modules` into the first of them and optimise that, keeping only what `ENTRY` needs."""
    module, *others = modules
    machine = _machine(target)
    for other in others:
        module.link_in(other, preserve=True)
    module.triple = triple(target)
    module.data_layout = str(machine.target_data)
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.name != ENTRY:
            symbol.linkage = "internal"
    module.verify()
    options = binding.create_pipeline_tuning_options(speed_level=2)
    # Kernels vectorise and unroll for themselves; LLVM's attempts only cost compile time.
    options.loop_vectorization = False
    options.slp_vectorization = False
    options.loop_unrolling = False
    passes = binding.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return module


def object_code(module: binding.ModuleRef, target: Target) -> bytes:
    return _machine(target).emit_object(module)


def assembly(module: binding.ModuleRef, target: Target) -> str:
    return _machine(target).emit_assembly(module)


@cache
def _linker() -> binding.LLJIT:
    # The default linker maps code and constants separately, and aborts if they land over 2 GB apart.
    return _never_freed(binding.create_lljit_compiler(use_jit_link=True))


def _never_freed(owner: object) -> binding.LLJIT:
    """Leak `owner`, as pool threads may still be running its code while the interpreter shuts down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))
    return owner


def load(code: bytes) -> int:
    """Load object code into this process, and return the address of its `ENTRY`."""
    library = binding.JITLibraryBuilder().add_object_img(code).add_current_process().export_symbol(ENTRY)
    return _never_freed(library.link(_linker(), f"octavo{next(_library_numbers)}"))[ENTRY]
