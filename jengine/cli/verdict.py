"""How `jengine verify` measures two layouts' differences, and which of them rounding explains."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from jengine.cli.terminal import plain

# For the loss, the outputs and the gradients, what `compare` gave for each tensor.
Comparisons = dict[str, list[dict[str, Any]]]

# The measure that is judged, and its limit. In bfloat16, rounding alone moves single entries of a real model's
# gradient by a third of the largest. FP8 rounds far more coarsely.
_LIMITS = {"float32": ("largest", 1e-4), "bfloat16": ("rms", 0.25), "fp8": ("rms", 0.5)}
# Of the second run, in float32. A near tie between experts or keys can fall either way, which moves a whole token.
_SECOND_LIMIT, _SECOND_LIMIT_WITH_TIES = 1e-3, 0.05
# Two sound layouts differ by up to 3 times what rounding does to one. A lost or doubled gradient differs by 1.
_TIMES_ROUNDING, _HIGHEST_LIMIT = 10, 0.75


class Difference(NamedTuple):
    largest: float
    rms: float
    limit: float
    where: str


class Check(NamedTuple):
    precision: str
    measure: str
    differences: dict[str, Difference]  # Of each kind, the tensor that is worst against its limit.

    @property
    def share(self) -> float:
        """Of its limit, that the worst difference takes."""
        return max(getattr(x, self.measure) / x.limit for x in self.differences.values())

    @property
    def passed(self) -> bool:
        return self.share <= 1


@dataclasses.dataclass(frozen=True)
class Verdict:
    samples: int
    layouts: tuple[str, str]  # The configured one, and the reference.
    checks: list[Check]

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)


def compare(where: str, found: np.ndarray, expected: np.ndarray) -> dict[str, Any]:
    """By each measure, the size of the difference and of the reference."""
    sides = np.abs(found - expected), np.abs(expected)
    rms = [math.sqrt(np.square(x).mean(dtype=np.float64)) for x in sides]
    return {"where": where, "largest": [float(x.max()) for x in sides], "rms": rms}


def judge(
    precision: str, found: Comparisons, rounding: Comparisons | None = None, tolerance: float | None = None
) -> Check:
    """`rounding` compares the same tensors with float32. In bfloat16, those that it moves most get a higher limit."""
    measure, limit = _LIMITS[precision]
    limits: dict[str, Any] = dict.fromkeys(found, tolerance or limit)
    if rounding is not None and precision == "bfloat16":
        for kind, comparisons in rounding.items():
            limits[kind] = np.clip(_TIMES_ROUNDING * _relative(comparisons, measure), limit, _HIGHEST_LIMIT)
    return Check(precision, measure, {kind: _worst(found[kind], measure, limits[kind]) for kind in found})


def judge_second_run(found: Comparisons, *, has_ties: bool) -> Check:
    limit = _SECOND_LIMIT_WITH_TIES if has_ties else _SECOND_LIMIT
    return Check("float32", "rms", {kind: _worst(found[kind], "rms", limit) for kind in found})


def _relative(comparisons: list[dict[str, Any]], measure: str) -> np.ndarray:
    """To a tensor's own size, or to 1% of the largest of any. What is not finite counts as infinite."""
    errors, scales = np.array([comparison[measure] for comparison in comparisons]).T
    with np.errstate(all="ignore"):
        relative = errors / np.maximum(scales, 0.01 * np.nanmax([1e-30, *scales]))
    return np.where(np.isnan(relative), np.inf, relative)


def _worst(comparisons: list[dict[str, Any]], measure: str, limit: float | np.ndarray) -> Difference:
    sizes = {name: _relative(comparisons, name) for name in ("largest", "rms")}
    limits = np.broadcast_to(limit, len(comparisons))
    at = int((sizes[measure] / limits).argmax())
    return Difference(float(sizes["largest"][at]), float(sizes["rms"][at]), float(limits[at]), comparisons[at]["where"])


def verdict_text(verdict: Verdict) -> str:
    lines = [f"{verdict.samples} sample(s) on {verdict.layouts[0]}, against one at a time on {verdict.layouts[1]}"]
    for check in verdict.checks:
        lines.append(f"{f'Relative difference, {check.precision}':<30}{'largest':>9}{'rms':>9}{'limit':>9}")
        for kind, x in check.differences.items():
            lines.append(f"  {kind:<28}{x.largest:9.1e}{x.rms:9.1e}{x.limit:9.1e}  {plain(x.where)}".rstrip())
    shares = (f"in {x.precision}, the {x.measure} difference is {x.share:.2g} times its limit" for x in verdict.checks)
    return "\n".join([*lines, f"{'PASSED' if verdict.passed else 'FAILED'}: {'; '.join(shares)}"])
