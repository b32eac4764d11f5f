"""Run the sections that are named, or all of them. Prints their tables, and saves them for report.py."""

import argparse
import json
import sys

import engine
import gguf_models
import guards
import long_context
import models
import operators
import overheads
import pages
import quality
import report
import scaling
import sharding
import sweep

from octavo.cli.info import machine
from octavo.cpu.simd.llvm import host_cpu

# A section is a function that yields one table's rows. Its name marks that table in the docs.
SECTIONS = {
    section.__name__: section
    for section in (
        operators.attention,
        operators.shapes,
        operators.targets,
        operators.mlp,
        operators.quantised,
        operators.experts,
        overheads.overheads,
        pages.layouts,
        pages.adapters,
        pages.biased,
        pages.writes,
        long_context.caches,
        long_context.sparse,
        long_context.saving,
        quality.divergence,
        quality.retrieval,
        engine.short_contexts,
        engine.long_contexts,
        engine.patched,
        models.start,
        models.memory,
        sharding.sharded,
        sharding.projection,
        scaling.scaling,
        guards.guards,
        sweep.sweep_attention,
        sweep.sweep_layers,
        sweep.sweep_rows,
        engine.sweep_models,
        gguf_models.gguf_speed,
        gguf_models.gguf_loading,
        gguf_models.gguf_accuracy,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", default=list(SECTIONS), help=", ".join(SECTIONS))
    names = parser.parse_args().sections
    if unknown := set(names) - set(SECTIONS):
        parser.error(f"no section {unknown.pop()!r}; choose from {', '.join(SECTIONS)}")
    print(machine())
    report.RESULTS.mkdir(parents=True, exist_ok=True)
    for name in names:
        rows = []
        for row in SECTIONS[name]():
            print(f"  measured {row['Case']}", file=sys.stderr)
            rows.append(row | {"CPU": host_cpu()})
        print(f"\n## {name}\n\n{report.table(rows)}\n", flush=True)
        (report.RESULTS / f"{name}.json").write_text(json.dumps(rows))


if __name__ == "__main__":
    main()
