"""Draw a run's loss."""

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

    training, held_out = {}, {}
    for line in lines:
        training[line["step"]] = line["loss"] if isinstance(line.get("loss"), int | float) else math.nan
        if isinstance(line.get("initial_eval_loss"), int | float):
            held_out[0] = line["initial_eval_loss"]
        if isinstance(line.get("eval_loss"), int | float):
            held_out[line["step"]] = line["eval_loss"]
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="loss")
    axes.plot(list(training), list(training.values()), ".-" if len(training) < 50 else "-", lw=1, label="training")
    if held_out:
        axes.plot(list(held_out), list(held_out.values()), "o--", label="held out")
    axes.locator_params("x", integer=True)
    axes.grid(alpha=0.3)
    axes.legend(loc="upper right")
    return figure
