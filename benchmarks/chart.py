"""Draws the drain and the bulk set of every side."""

from harness import median
from matplotlib import rc_context
from matplotlib.figure import Figure


def draw(panels, path):
    """`panels` maps a title to the runs of each side, by its label."""
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    for axes, (title, sides) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        labels = sorted(sides, key=lambda label: median(sides[label]))
        rates = [median(sides[label]) for label in labels]
        colours = ["#1f6feb" if label.startswith("Tickwright") else "#adb5bd" for label in labels]
        axes.bar_label(axes.barh(labels, rates, color=colours), fmt="{:,.0f}", padding=3)
        axes.set_title(title, loc="left")
        axes.set_xticks([])
        axes.margins(x=0.18)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "fixed"}):
        figure.savefig(path, metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
