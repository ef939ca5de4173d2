"""Draw docs/images/speed.png from the table of speeds in docs/performance.md."""

import re
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
ROW = r"^\| `([\w-]+)` \| ([\d,]+) \([\d.]+ GiB\) \| ([\d,]+) \("


def main():
    names, *columns = zip(*re.findall(ROW, (DOCS / "performance.md").read_text(), re.MULTILINE), strict=True)
    figure = Figure(figsize=(7, 0.9 + 0.7 * len(names)), layout="constrained")
    axes, rows = figure.subplots(), np.arange(len(names))
    for label, color, shift, texts in zip(("jengine", "torchtitan"), ("C0", "0.7"), (-0.2, 0.2), columns, strict=True):
        bars = axes.barh(rows + shift, [int(x.replace(",", "")) for x in texts], 0.38, label=label, color=color)
        axes.bar_label(bars, texts, padding=3)
    axes.set(yticks=rows, yticklabels=names, xlabel="tokens a second on one H100")
    axes.margins(x=0.12)
    axes.invert_yaxis()
    axes.legend()
    figure.savefig(DOCS / "images/speed.png", dpi=100)


if __name__ == "__main__":
    main()
