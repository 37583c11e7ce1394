"""Draws the batch-1 fp16 results of compare.py.

python benchmarks/chart.py results.json docs/performance.svg "NVIDIA H200"
"""

import json
import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from models import BATCH_ONE

COLUMNS = {
    "vkdelegate fp16": ("vkdelegate", "#c2410c"),
    "compiled graph fp16": ("torch.compile with a CUDA graph", "#334155"),
    "CUDA graph fp16": ("CUDA graph", "#94a3b8"),
}


def main() -> None:
    results, path, device = sys.argv[1:]
    rows = {case: row for case, row in json.loads(Path(results).read_text()).items() if case in BATCH_ONE}
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    columns = [column for column in COLUMNS if all(column in row for row in rows.values())]
    width = 0.84 / len(columns)
    for number, column in enumerate(columns):
        (label, colour), shift = COLUMNS[column], width * (number - (len(columns) - 1) / 2)
        times = [row[column]["ms"] for row in rows.values()]
        drawn = axes.bar([place + shift for place in range(len(rows))], times, width - 0.01, label=label, color=colour)
        axes.bar_label(drawn, fmt="%.2f", fontsize=7)
    axes.set_xticks(range(len(rows)), rows)
    axes.set(ylabel="ms, host to host", title=f"Batch 1 in fp16 on an {device}; lower is better", ymargin=0.2)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, ncols=len(columns), loc="upper left")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    main()
