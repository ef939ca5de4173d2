"""Draw a run's loss, or its reward."""

import logging
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

logger = logging.getLogger(__name__)


def plot_loss(lines: Iterable[Mapping[str, Any]], path: Path) -> None:
    """Plot the lines of the metrics. A failure is only a warning, since the training is done."""
    try:
        loss_figure(lines).savefig(path, dpi=120)
    except (ImportError, OSError) as error:
        logger.warning("%s was not written: %s", path, error)


def loss_figure(lines: Iterable[Mapping[str, Any]]) -> Any:
    from matplotlib.figure import Figure  # Not pyplot, which would choose a backend for the whole process.

    training, held_out, name = {}, {}, "loss"
    for line in lines:
        name = "reward" if "reward" in line else name  # A policy's loss stays near 0, and says nothing.
        training[line["step"]] = line[name] if isinstance(line.get(name), int | float) else math.nan
        if isinstance(line.get(f"initial_eval_{name}"), int | float):
            held_out[0] = line[f"initial_eval_{name}"]
        if isinstance(line.get(f"eval_{name}"), int | float):
            held_out[line["step"]] = line[f"eval_{name}"]
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel=name)
    axes.plot(list(training), list(training.values()), ".-" if len(training) < 50 else "-", lw=1, label="training")
    if held_out:
        axes.plot(list(held_out), list(held_out.values()), "o--", label="held out")
    axes.locator_params("x", integer=True)
    axes.grid(alpha=0.3)
    axes.legend(loc="upper right" if name == "loss" else "lower right")
    return figure
