"""How many steps a config asks for."""

import math

from jengine.errors import ConfigError
from jengine.recipes.config.fields import LARGEST
from jengine.recipes.config.schema import MAX_WARMUP_STEPS, Config


def count_steps(config: Config, steps_per_epoch: int) -> int:
    """One epoch by default; with both `steps` and `epochs`, whichever ends first."""
    train = config.train
    by_epochs = math.inf if train.steps and train.epochs is None else round((train.epochs or 1) * steps_per_epoch, 6)
    steps = min(by_epochs, train.steps or math.inf)
    key = "steps" if steps == train.steps else "epochs"
    most = 20 * MAX_WARMUP_STEPS + 19 if config.optimizer.warmup_steps is None else LARGEST
    if steps > most:
        advice = "" if most == LARGEST else ", or a warm-up of 5% of them would never end; set optimizer.warmup_steps"
        raise ConfigError(f"train.{key}={getattr(train, key)} is too large: a run has at most {most:.3g} steps{advice}")
    return max(1, math.ceil(steps))
