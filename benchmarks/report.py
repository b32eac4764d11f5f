"""Results as Markdown tables and charts. Run this file to put the saved results in the docs."""

import json
import re
from pathlib import Path

from matplotlib import pyplot

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "build/results"
_CHARTED = {"attention": "Attention", "mlp": "Gated MLP", "long_contexts": "Whole models"}
_HEADLINES = {
    "f16 decode 32,768, 32/8 x 128": "Decode attention, 32,768 tokens, f16",
    "int8 decode 32,768, 32/8 x 128": "The same, int8",
    "f16 prefill 2,048, 32/8 x 128": "Prefill attention, 2,048 tokens, f16",
    "q8_0 MLP 512 tokens, 5120 x 3072": "Gated MLP, Q8_0, 512 tokens",
    "SmolLM2 8-bit, generation, 8,000": "SmolLM2-135M, generating at depth 8,000",
    "SmolLM2 8-bit, generation, 128": "The same, at depth 128",
    "granite 8-bit, prompt, 8,000": "granite-3.1-1b-a400m, a prompt of 8,000",
}
_NO_METADATA = {"Date": None, "Creator": None}

pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "octavo"})  # small, and the same each time


def _cell(value: object) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def table(rows: list[dict]) -> str:
    columns = [name for name in max(rows, key=len) if name != "CPU"]
    heading = [f"Case, on {rows[0]['CPU']}", *columns[1:]] if "CPU" in rows[0] else columns
    lines = [heading, ["---"] * len(columns), *([_cell(row.get(name, "")) for name in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _lead_label(results: dict[str, list[dict]]) -> str:
    return f"Octavo's speed over the fastest peer's, on two {results['attention'][0]['CPU']} cores"


def _draw(results: dict[str, list[dict]], path: Path) -> None:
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
    figure, panels = pyplot.subplots(1, 2, sharey=True, figsize=(10, 4.5), layout="tight")
    for panel, column in zip(panels, [name for name in rows[0] if name.endswith(" KL")], strict=True):
        timed = [(row["Attention's speed"], row[column], row["Case"]) for row in rows if row["Attention's speed"]]
        for number, (speed, loss, name) in enumerate(point for point in sorted(timed) if point[1]):
            panel.scatter(speed, loss, color="#c4622d" if "sparse" in name else "#3b6ea5")
            offset = 0, 6 if number % 2 or " by" in name else -13  # so that neighbours' names do not meet
            panel.annotate(
                name.replace(" by", "\nby"), (speed, loss), offset, textcoords="offset points", ha="center", size=8
            )
        panel.set(yscale="log", xlabel="Decode attention's speed over dense f16's, at 32,768 tokens")
        panel.set_title(f"{column.removesuffix(' KL')}: lower and further right is better", loc="left")
        panel.margins(0.15)
    panels[0].set_ylabel("Mean KL divergence from the f16 cache")
    figure.savefig(path, metadata=_NO_METADATA)


def publish() -> None:
    results = {path.stem: json.loads(path.read_text()) for path in RESULTS.glob("*.json")}
    tables = re.compile(r"(<!-- (\w+) -->\n)(?:\|.*\n)*")  # each follows a comment that names its section

    def renewed(match: re.Match) -> str:  # no one machine has the results of every section
        return f"{match[1]}{table(results[match[2]])}\n" if match[2] in results else match[0]

    for page in ROOT.glob("docs/*.md"):
        page.write_text(tables.sub(renewed, page.read_text()))
    if "divergence" in results:
        _draw_quality(results["divergence"], ROOT / "docs/quality.svg")
    if {*_CHARTED, "caches", "quantised", "short_contexts"} <= results.keys():
        _draw(results, ROOT / "docs/performance.svg")
        _draw_headline(results, ROOT / "docs/headline.svg")


if __name__ == "__main__":
    publish()
