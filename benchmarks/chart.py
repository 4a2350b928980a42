"""Draws docs/performance.svg from a baseline: `python benchmarks/chart.py benchmarks/baselines/GPU.json`."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

PREFIX = "test_step::test_step["


def main(path: Path, output: Path) -> None:
    baseline = json.loads(path.read_bytes())
    rows = {name[len(PREFIX) : -1]: row for name, row in baseline["results"].items() if name.startswith(PREFIX)}
    names = sorted((name for name in rows if "speedup" in rows[name]), key=lambda name: rows[name]["speedup"])
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "kvcanary", "font.size": 9})
    figure, axes = plt.subplots(figsize=(8, 4.8), layout="constrained")
    for offset, key, label, colour in (
        (0.2, "sglang_us", "SGLang 1.0.1", "#9aa0a6"),
        (-0.2, "median_us", "kvcanary", "#d99000"),
    ):
        places = [index + offset for index in range(len(names))]
        bars = axes.barh(places, [rows[name][key] for name in names], 0.4, label=label, color=colour)
        axes.bar_label(bars, fmt="{:,.0f}", padding=2, fontsize=8)
    axes.set_yticks(range(len(names)), [f"{name}   ({rows[name]['speedup']:.1f}x)" for name in names])
    axes.set(
        xscale="log", xlim=(5, 5000), xlabel="microseconds a step (log scale; less is better)", title=baseline["gpu"]
    )
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(output, metadata={"Date": None} if output.suffix == ".svg" else None)


if __name__ == "__main__":
    main(
        Path(sys.argv[1]), Path(sys.argv[2]) if sys.argv[2:] else Path(__file__).parents[1] / "docs" / "performance.svg"
    )
