"""Changes that wait for a card's verdict. Each variant is a workload without one of them, or with other settings.

Once it is timed, keep the winner in the engine and take the variant out.
"""

import dataclasses
import os
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

VARIABLE = "JENGINE_BENCH_VARIANT"


class Variant(NamedTuple):
    workload: str
    flags: tuple[str, ...] = ()  # Of `jengine bench`.
    change: Callable[[], Any] = lambda: None  # It runs before anything is traced.


def _without_kernels(*names: str) -> None:
    from jengine.kernels.gate import Verdicts

    allows = Verdicts.allows
    mock.patch.object(Verdicts, "allows", lambda self, use: use.kernel not in names and allows(self, use)).start()


def _without_tail() -> None:
    from jengine.step import platform

    platform.GPU_SIZES = platform.GPU_SIZES._replace(tail_from=None)


def _adding_afterwards() -> None:
    mock.patch("jengine.parallel.layout.WeightLayout.adds_in_kernel", lambda *_: False).start()


def _moe_in_fp8(*, experts: bool) -> None:
    from jengine.cli.workloads import WORKLOADS

    WORKLOADS["moe"] = dataclasses.replace(WORKLOADS["moe"], fp8="delayed", fp8_experts=experts)


VARIANTS = {
    "moe-fp8-experts": Variant("moe", change=lambda: _moe_in_fp8(experts=True)),
    "moe-fp8": Variant("moe", change=lambda: _moe_in_fp8(experts=False)),
    "fp8-xla-cast": Variant("dense-fp8", change=lambda: _without_kernels("hopper-fp8-cast", "hopper-fp8-mlp")),
    "chat-no-tail": Variant("chat", change=_without_tail),
    "lora-unfused": Variant("lora", change=lambda: _without_kernels("hopper-lora-mlp")),
    "moe-adding-afterwards": Variant("moe", change=_adding_afterwards),
    "moe-32768": Variant("moe", ("--microbatch-tokens", "32768")),
    "chat-16384": Variant("chat", ("--microbatch-tokens", "16384")),
}


def apply() -> None:
    """Make the change of the variant that this process runs, if any."""
    if name := os.environ.get(VARIABLE):
        VARIANTS[name].change()
