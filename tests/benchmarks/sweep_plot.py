"""Draws sweep.py's curves, with the Python of bench.extra.yml: python sweep_plot.py SWEEP.json PICTURE.svg"""

import json
import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from gradkeel.bench.results import OURS, describe_size

COLOURS = {OURS: "C0", "Open MPI": "C1", "Gloo": "C2"}
SIZES = [4, 2**7, 2**12, 2**17, 2**22, 2**27]
TIMES = {1e-6: "1 µs", 1e-5: "10 µs", 1e-4: "100 µs", 1e-3: "1 ms", 1e-2: "10 ms", 1e-1: "100 ms"}


def draw(settings, path):
    figure = Figure(figsize=(4 * len(settings), 3.8), layout="constrained")
    panels = figure.subplots(1, len(settings), sharey=True, squeeze=False)[0]
    for axes, (setting, curves) in zip(panels, settings.items(), strict=True):
        for name, curve in curves.items():
            sizes, times = [each["bytes"] for each in curve], [each["median"] for each in curve]
            axes.loglog(sizes, times, color=COLOURS[name], label=name, linewidth=2 if name == OURS else 1.2)
        axes.set_xticks(SIZES, map(describe_size, SIZES), fontsize=8)
        axes.set_yticks(list(TIMES), TIMES.values(), fontsize=8)
        axes.minorticks_off()
        axes.grid(alpha=0.3)
        axes.set_title(setting, fontsize=10)
        axes.legend(loc="lower right", fontsize=8)
    panels[0].set_ylabel("Time of one all-reduce")
    # Text stays text, which keeps the file small. Equal figures give an equal file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "sweep"}):
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), sys.argv[2])
