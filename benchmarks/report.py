"""Results as Markdown tables and a chart. Run this file to put the saved results in docs/performance.md."""

import json
import re
from pathlib import Path

from matplotlib import pyplot

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "build/results"
_CHARTED = {"attention": "Attention", "mlp": "Gated MLP", "model": "SmolLM2-135M, bf16"}


def _cell(value: object) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def table(rows: list[dict]) -> str:
    columns = list(max(rows, key=len))
    lines = [columns, ["---"] * len(columns), *([_cell(row.get(name, "")) for name in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _draw(results: dict[str, list[dict]], path: Path) -> None:
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "octavo"})  # small, and the same each time
    heights = [len(results[section]) + 1 for section in _CHARTED]
    figure, panels = pyplot.subplots(len(_CHARTED), sharex=True, height_ratios=heights, figsize=(8, 9), layout="tight")
    for panel, (section, title) in zip(panels, _CHARTED.items(), strict=True):
        rows = results[section][::-1]
        bars = panel.barh([row["Case"] for row in rows], [row["Lead"] for row in rows], color="#3b6ea5")
        panel.bar_label(bars, fmt="%.2f", padding=3)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set_title(title, loc="left")
        panel.margins(x=0.1, y=0.02)
    panels[-1].set_xlabel("Octavo's speed over the fastest peer's")
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def publish() -> None:
    results = {path.stem: json.loads(path.read_text()) for path in RESULTS.glob("*.json")}
    page = ROOT / "docs/performance.md"
    tables = re.compile(r"(<!-- (\w+) -->\n)(?:\|.*\n)*")  # each follows a comment that names its section

    def renewed(match: re.Match) -> str:  # no one machine has the results of every section
        return f"{match[1]}{table(results[match[2]])}\n" if match[2] in results else match[0]

    page.write_text(tables.sub(renewed, page.read_text()))
    if _CHARTED.keys() <= results.keys():
        _draw(results, page.with_suffix(".svg"))


if __name__ == "__main__":
    publish()
