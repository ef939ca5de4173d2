"""The step that a run has last taken, and how far the work after it has got."""

import dataclasses
from typing import Any

from jengine.engine.engine import Engine
from jengine.engine.state import TrainState
from jengine.recipes.hooks import Hooks
from jengine.recipes.step_info import TrainStepInfo


@dataclasses.dataclass
class Progress:
    state: TrainState
    info: TrainStepInfo
    skipped_in_a_row: int
    owes_evaluation: bool
    sound: bool = True  # False where the weights may be spoilt, and should not replace a checkpoint.
    logged: bool = False
    hooks_called: bool = False
    saved: bool = False  # With its evaluation and its hooks' state.

    def line(self) -> dict[str, Any]:
        """The step's line of the metrics."""
        # Only hooks get the arrays. A count for each expert of each layer would be most of the file.
        line = {name: value for name, value in self.info.as_dict().items() if not isinstance(value, list)}
        return line | {"skip_reason_name": self.info.skip_reason.name} if self.info.skipped else line

    def call_hooks(self, hooks: Hooks, engine: Engine) -> None:
        self.hooks_called = True  # First, so that a hook that fails is not called again.
        hooks(self.info, engine, self.state)
