"""Draws the README's chart from its table of speeds."""

import math
import re
from pathlib import Path

from benchmarks.report import OURS

_ROOT = Path(__file__).parent.parent
PICTURE = _ROOT / "docs" / "speed.svg"
COLUMNS = 2
_FIGURE = r"\d[\d,]*(?:\.\d+)?"


def headlines() -> dict[str, dict[str, str]]:
    """For each piece of work, each contender's figure as it is written."""
    rows = re.findall(
        rf"^\| (.*?) \| (.*?) \| ({_FIGURE}) \| ([^|]+) \|", (_ROOT / "README.md").read_text(), re.MULTILINE
    )
    return {
        f"{work}; {hardware}": {OURS: ours, **dict(peer.rsplit(" ", 1) for peer in peers.split(", "))}
        for work, hardware, ours, peers in rows
    }


def draw() -> None:
    import matplotlib
    from matplotlib.figure import Figure

    found = headlines()
    rows, most = math.ceil(len(found) / COLUMNS), max(map(len, found.values()))
    figure = Figure(figsize=(5.25 * COLUMNS, rows * (0.2 * most + 0.3) + 0.3), layout="constrained")
    for place, (title, figures) in enumerate(found.items(), 1):
        axes = figure.add_subplot(rows, COLUMNS, place)
        colours = ["#c8501e" if who == OURS else "#a8adb3" for who in figures]
        bars = axes.barh(list(figures), [float(text.replace(",", "")) for text in figures.values()], color=colours)
        axes.bar_label(bars, list(figures.values()), padding=3)
        axes.set_title(title, loc="left", size=9, weight="bold")
        axes.set(frame_on=False, xticks=[], xmargin=0.15, ylim=(most - 0.5, -0.5))
        axes.tick_params(left=False)
    figure.supxlabel("Tokens per second. Each panel has its own scale.", size=9)
    # Text stays text, and the same figures give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": OURS}):
        figure.savefig(PICTURE, metadata={"Date": None})
