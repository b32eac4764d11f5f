"""Turn benchmark results into Markdown tables and charts. Run this file to put the saved results in the docs."""

import json
import re
from pathlib import Path

from matplotlib import pyplot

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "build/results"
# Results name a CPU as LLVM does. One that is not listed here is published under that name.
_CPU_NAMES = {"znver2": "AMD Zen 2", "znver3": "AMD Zen 3", "znver4": "AMD Zen 4", "znver5": "AMD Zen 5"}
# The sections in performance.svg, with their titles.
_CHARTED = {"attention": "Attention", "mlp": "Gated MLP", "long_contexts": "Whole models"}
# The cases in headline.svg, with their labels.
_HEADLINES = {
    "f16 decode 32,768, 32/8 x 128": "Decode attention, 32,768 tokens, f16",
    "int8 decode 32,768, 32/8 x 128": "The same, int8",
    "f16 prefill 2,048, 32/8 x 128": "Prefill attention, 2,048 tokens, f16",
    "q8_0 MLP 512 tokens, 5120 x 3072": "Gated MLP, Q8_0, 512 tokens",
    "SmolLM2 8-bit, generation, 8,000": "SmolLM2-135M, generating at depth 8,000",
    "SmolLM2 8-bit, generation, 128": "The same, at depth 128",
    "granite 8-bit, prompt, 8,000": "granite-3.1-1b-a400m, a prompt of 8,000",
}
# A comment that names a section, and the table that follows it.
_MARKED_TABLE = re.compile(r"(?P<marker><!-- (?P<section>\w+) -->\n)(?:\|.*\n)*")
_NO_METADATA = {"Date": None, "Creator": None}

# Text stays text and ids are repeatable, so the files are small and change only when their figures do.
pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "octavo"})


def _cpu_name(row: dict) -> str:
    return _CPU_NAMES.get(row["CPU"], row["CPU"])


def _cell(value: object) -> str:
    """Format a float to three significant figures, or as a whole number from 100 up."""
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def table(rows: list[dict]) -> str:
    """Format rows as a Markdown table. The fullest row gives the columns, and "CPU" goes in the first heading."""
    columns = [name for name in max(rows, key=len) if name != "CPU"]
    heading = list(columns)
    if "CPU" in rows[0]:
        heading[0] = f"Case, on {_cpu_name(rows[0])}"
    lines = [heading, ["---"] * len(columns)]
    lines += [[_cell(row.get(name, "")) for name in columns] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _lead_label(results: dict[str, list[dict]]) -> str:
    return f"Octavo's speed over the fastest peer's, on two {_cpu_name(results['attention'][0])} cores"


def _draw_leads(results: dict[str, list[dict]], path: Path) -> None:
    """Chart Octavo's lead over the fastest peer, for every case of the sections in `_CHARTED`."""
    heights = [len(results[section]) + 1 for section in _CHARTED]
    figure, panels = pyplot.subplots(len(_CHARTED), sharex=True, height_ratios=heights, figsize=(8, 11), layout="tight")
    for panel, (section, title) in zip(panels, _CHARTED.items(), strict=True):
        rows = results[section][::-1]
        bars = panel.barh([row["Case"] for row in rows], [row["Lead"] for row in rows], color="#3b6ea5")
        panel.bar_label(bars, fmt="%.2f", padding=3)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set_title(title, loc="left")
        panel.margins(x=0.1, y=0.02)
    panels[-1].set_xlabel(_lead_label(results))
    figure.savefig(path, metadata=_NO_METADATA)


def _draw_headline(results: dict[str, list[dict]], path: Path) -> None:
    leads = {row["Case"]: row["Lead"] for rows in results.values() for row in rows if "Lead" in row}
    figure, panel = pyplot.subplots(figsize=(8, 2.9), layout="tight")
    bars = panel.barh(list(_HEADLINES.values())[::-1], [leads[case] for case in _HEADLINES][::-1], color="#3b6ea5")
    panel.bar_label(bars, fmt="%.1fx", padding=3)
    panel.axvline(1, color="black", linewidth=0.8)
    panel.set_xlabel(_lead_label(results))
    panel.margins(x=0.1)
    figure.savefig(path, metadata=_NO_METADATA)


def _draw_quality(rows: list[dict], path: Path) -> None:
    """Plot each cache scheme's KL divergence against its speed, with one panel for each model."""
    figure, panels = pyplot.subplots(1, 2, sharey=True, figsize=(10, 4.5), layout="tight")
    for panel, column in zip(panels, [name for name in rows[0] if name.endswith(" KL")], strict=True):
        timed = [(row["Attention's speed"], row[column], row["Case"]) for row in rows if row["Attention's speed"]]
        points = [(speed, loss, name) for speed, loss, name in sorted(timed) if loss]  # a log scale has no zero
        for number, (speed, loss, name) in enumerate(points):
            panel.scatter(speed, loss, color="#c4622d" if "sparse" in name else "#3b6ea5")
            is_above = number % 2 == 1 or " by" in name  # labels alternate, so that neighbours do not collide
            offset = (0, 6) if is_above else (0, -13)
            panel.annotate(
                name.replace(" by", "\nby"), (speed, loss), offset, textcoords="offset points", ha="center", size=8
            )
        panel.set(yscale="log", xlabel="Decode attention's speed over dense f16's, at 32,768 tokens")
        panel.set_title(f"{column.removesuffix(' KL')}: lower and further right is better", loc="left")
        panel.margins(0.15)
    panels[0].set_ylabel("Mean KL divergence from the f16 cache")
    figure.savefig(path, metadata=_NO_METADATA)


def publish() -> None:
    """Rewrite each table that follows a `<!-- section -->` comment on any page, and redraw the charts.

    A table or a chart whose results are not in `RESULTS` is left as it is.
    """
    results = {path.stem: json.loads(path.read_text()) for path in RESULTS.glob("*.json")}

    def renewed(match: re.Match) -> str:
        if match["section"] not in results:  # no one machine has the results of every section
            return match.group()
        return f"{match['marker']}{table(results[match['section']])}\n"

    for page in ROOT.glob("docs/*.md"):
        page.write_text(_MARKED_TABLE.sub(renewed, page.read_text()))
    if "divergence" in results:
        _draw_quality(results["divergence"], ROOT / "docs/quality.svg")
    if {*_CHARTED, "caches", "quantised", "short_contexts"} <= results.keys():
        _draw_leads(results, ROOT / "docs/performance.svg")
        _draw_headline(results, ROOT / "docs/headline.svg")


if __name__ == "__main__":
    publish()
