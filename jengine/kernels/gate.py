"""Decide, while a program is traced, between a fast kernel and its portable twin.

The code that picks a fast kernel asks `allows` last, once it knows that the card and the shapes suit the kernel.
"""

import contextlib
import dataclasses
import logging
from typing import NamedTuple

import jax

logger = logging.getLogger(__name__)


class Use(NamedTuple):
    """A fast kernel at a model's widths. `cases.KERNELS` says what each kernel's widths are."""

    kernel: str
    widths: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.kernel} at {' x '.join(map(str, self.widths))}"


@dataclasses.dataclass(frozen=True)
class Verdicts:
    """Allows only what has matched its twin on the card."""

    passed: frozenset[Use]
    failed: frozenset[Use]

    def allows(self, use: Use) -> bool:
        if use not in self.passed | self.failed:
            logger.warning("the kernel %s was not checked at start-up, so its slower portable twin runs", use)
        return use in self.passed


@dataclasses.dataclass(frozen=True, eq=False)
class Recorder:
    """Gives every question the same answer, and lists what was asked."""

    answer: bool
    asked: set[Use] = dataclasses.field(default_factory=set)

    def allows(self, use: Use) -> bool:
        self.asked.add(use)
        return self.answer


# JAX keys its caches on this value, so a layer that was traced under other verdicts is traced again.
_judge = jax.make_user_context(None)


def judged_by(judge: Verdicts | Recorder | None) -> contextlib.AbstractContextManager[None]:
    """Within this context `judge` answers. None allows every kernel, as when lowering for a card that is not there."""
    return _judge(judge)


def allows(kernel: str, *widths: int) -> bool:
    return _judge.value is None or _judge.value.allows(Use(kernel, widths))
