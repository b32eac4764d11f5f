"""`octavo bench`."""

from typing import Annotated

import typer

from octavo.bench.cases import RAGGED_LENGTHS, AttentionCase, Case, MlpCase
from octavo.bench.timing import interleave, peak_rate, read_bandwidth
from octavo.cli.info import machine
from octavo.cli.terminal import report_compiling
from octavo.formats import BF16, F16, F32, INT4, INT8


def _cases() -> list[Case]:
    cases: list[Case] = []
    for stored in F16, BF16:
        cases += [AttentionCase(stored, lengths) for lengths in [(2048,), (32768,), RAGGED_LENGTHS]]
        cases += [AttentionCase(stored, (2048,), queries=2048), *(MlpCase(stored, tokens) for tokens in (1, 30, 512))]
    return cases + [AttentionCase(stored, (32768,)) for stored in (INT8, INT4)]


def bench(only: Annotated[str, typer.Option(help="Run the rows that contain this, such as 'bf16 MLP'.")] = "") -> None:
    """Measure this machine's bandwidth and peak rates, and each kernel's share of them. Close other programs first."""
    cases = {name: case for case in _cases() if only.lower() in (name := f"{case.stored.name} {case}").lower()}
    if not cases:
        raise ValueError(f"no row contains {only!r}; try 'decode', 'prefill' or 'MLP'")
    report_compiling()
    print(machine())
    print(f"Memory reads {read_bandwidth() / 1e9:,.1f} GB/s")
    print(f"Peak GFLOP/s {peak_rate(F32) / 1e9:,.0f} with f32 or f16, {peak_rate(BF16) / 1e9:,.0f} with bf16\n")
    print(f"{'':42}{'ms':>9}{'GB/s':>8}{'GFLOP/s':>9}  Share of the limit")
    for name, case in cases.items():
        work = case.work
        timing = interleave(work, {name: case.calls(work.copies)}, rounds=5)
        seconds = timing.seconds[name]
        rates = f"{work.nbytes / seconds / 1e9:8.1f}{work.operations / seconds / 1e9:9.0f}"
        print(f"{name:42}{seconds * 1e3:9.3f}{rates}  {timing.shares[name]:.0%} of {timing.bound_by}", flush=True)
