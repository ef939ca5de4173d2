"""Score held-out data, file by file."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from jengine.engine.state import TrainState
from jengine.recipes.loader import HeldOut
from jengine.recipes.monitoring.compile_timer import CompileTimer
from jengine.recipes.objectives import Samples, Sums

Figures = dict[str, float]


class Scorer(Protocol):
    """What an evaluation needs of an objective."""

    def prepare(self, samples: Samples) -> Any: ...

    def score(self, state: TrainState, prepared: Any) -> Sums: ...


@dataclasses.dataclass(frozen=True)
class Scores:
    pooled: Figures  # Over the tokens, or the pairs, of all files together.
    files: dict[str, Figures]

    def as_metrics(self, prefix: str) -> Figures:
        """Under names such as `eval_loss`, and with several files also `eval_loss/FILE`."""
        metrics = {f"{prefix}{name}": x for name, x in self.pooled.items()}
        if len(self.files) > 1:
            for file, figures in self.files.items():
                metrics |= {f"{prefix}{name}/{file}": x for name, x in figures.items()}
        return metrics


def evaluate(
    objective: Scorer, state: TrainState, held_out: HeldOut, stop: Callable[[], bool] = lambda: False
) -> Scores | None:
    """All processes call it together. It gives None if `stop`, which is asked before each batch, holds on any."""

    def prepare(samples: Samples) -> bool:
        """Within the exchange, so that no process waits on its devices for one that has failed."""
        if not (stopped := stop()):
            prepared.append(objective.prepare(samples))
        return stopped

    prepared: list[Any] = []
    pooled = _Means()
    files = {name: _Means() for name in held_out.names}
    with CompileTimer("the held-out loss"):
        for index, name in enumerate(held_out.names):
            for samples in held_out.batches(index):
                if held_out.group.gather(functools.partial(prepare, samples), any):
                    return None
                sums = objective.score(state, prepared.pop())
                pooled.add(sums)
                files[name].add(sums)
    return Scores(pooled.figures(), {name: means.figures() for name, means in files.items()})


def describe(figures: Figures) -> str:
    """The value of the `main_figure`, and then the others, as in "0.2676, token accuracy 91.3%"."""
    main = main_figure(figures)
    others = [
        f"{name.replace('_', ' ')} {x:{'.1%' if name.endswith(('accuracy', '_share')) else '.4f'}}"
        for name, x in figures.items()
        if name != main
    ]
    return ", ".join([f"{figures.get(main, float('nan')):.4f}", *others])


def main_figure(figures: Mapping[str, Any]) -> str:
    return "reward" if "reward" in figures else "loss"


class _Means:
    def __init__(self) -> None:
        self._sums: Figures = collections.defaultdict(float)
        self._counts: Figures = collections.defaultdict(float)

    def add(self, sums: Mapping[str, tuple[float, float]]) -> None:
        for name, (total, count) in sums.items():
            self._sums[name] += total
            self._counts[name] += count

    def figures(self) -> Figures:
        """A mean over nothing is NaN, since 0 would read as a perfect loss."""
        return {name: self._sums[name] / count if count else float("nan") for name, count in self._counts.items()}
