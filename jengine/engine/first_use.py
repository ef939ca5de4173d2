"""Check each fast kernel that a model uses against its portable twin, before its first use on a card."""

import contextlib
import dataclasses
import hashlib
import json
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from jengine import installation
from jengine.batching.batch import Batch
from jengine.batching.collate import collate, with_blank_patches
from jengine.batching.samples import Accepted, check_datums
from jengine.batching.shapes import Planner
from jengine.datum import Datum
from jengine.engine.runtime import Runtime
from jengine.kernels import gate, hopper
from jengine.kernels.compare import Trial, Verdict, compare
from jengine.kernels.gate import Use, Verdicts
from jengine.parallel.group import Group
from jengine.step import platform
from jengine.step.step import Step, Totals

logger = logging.getLogger(__name__)
# Every kernel takes this many tokens, so the probe meets all that the model's widths allow.
_PROBE_TOKENS = 2048


def probe(step: Step, planner: Planner, group: Group) -> tuple[Totals, Verdicts | None]:
    """Trace the model once, for the shapes of its totals and the kernels that it asks for, and check those kernels.

    There are no verdicts without a card to run them on.
    """
    mesh = step.layout.mesh
    card = platform.local_card(mesh)
    if card is None:
        return step.abstract_totals(_one_token(planner)), None
    tokens = _PROBE_TOKENS * step.split.shards
    planner = dataclasses.replace(planner, budget=tokens, default_tokens=4 * tokens)
    with gate.judged_by(recorder := gate.Recorder(answer=False)):
        totals = step.abstract_totals(with_blank_patches(_one_token(planner), planner))
    return totals, _agree(sorted(recorder.asked), card, mesh, group)


def judge(runtime: Runtime, trace: Callable[[], Any]) -> Verdicts | None:
    """The runtime's verdicts, and those on any other kernels that `trace` asks for. Every process must call it.

    `trace` traces a function that is not yet a `Program`, as `jax.eval_shape` does. Without a card it is not called.
    """
    mesh, known = runtime.layout.mesh, runtime.kernels.verdicts
    card = platform.local_card(mesh)
    if card is None or known is None:
        return known
    with hopper.switched(runtime.kernels.hopper), gate.judged_by(recorder := gate.Recorder(answer=False)):
        trace()
    new = _agree(sorted(recorder.asked - known.passed - known.failed), card, mesh, runtime.group)
    return Verdicts(known.passed | new.passed, known.failed | new.failed)


def _one_token(planner: Planner) -> Batch:
    return collate(check_datums([Datum.from_tokens([0, 0])], Accepted(1)), planner)


def _agree(uses: Sequence[Use], card: Any, mesh: Mesh, group: Group) -> Verdicts:
    """All processes must trace the same program, so a kernel that fails on one is refused on all."""
    problems = group.gather(lambda: _own_problems(uses, card, mesh))
    failed = set()
    for member, own in zip(group.members, problems, strict=True):
        for use in uses:
            if str(use) in own and use not in failed:
                failed.add(use)
                where = "" if group.alone else f"on process {member}, "
                logger.warning("the kernel %s gives way to its slower portable twin: %s%s", use, where, own[str(use)])
    return Verdicts(frozenset(uses) - failed, frozenset(failed))


def _own_problems(uses: Sequence[Use], card: Any, mesh: Mesh) -> dict[str, str]:
    if not uses:
        return {}
    cache = _VerdictCache(card)
    verdicts = {use: verdict for use in uses if (verdict := cache.read(use)) is not None}
    if new := [use for use in uses if use not in verdicts]:
        logger.info("checking against their portable twins, once: %s", ", ".join(map(str, new)))
        found = compare([Trial(use) for use in new], card, platform.compiler_options(mesh))
        try:
            for use, verdict in zip(new, found, strict=True):
                verdicts[use] = verdict
                cache.write(use, verdict)  # At once, since a kernel that faults takes the later checks with it.
        except jax.errors.JaxRuntimeError as error:
            for use in new:
                if use in verdicts and verdicts[use].problem:
                    error.add_note(f"Before this, the kernel {use} failed its check. A new start does without it.")
            raise
    return {str(use): f"{x.problem}{cache.advice(use)}" for use, x in verdicts.items() if x.problem}


class _VerdictCache:
    """A file for each use of a kernel, on this kind of card, with these libraries and this source of the kernels."""

    def __init__(self, card: Any) -> None:
        self._folder = installation.cache_folder("kernels")
        libraries = installation.versions(*installation.KERNEL_LIBRARIES)
        source = installation.source_digest(Path(gate.__file__).parent)
        self._setup = [card.device_kind, card.client.platform_version, jax.__version__, libraries, source]

    def read(self, use: Use) -> Verdict | None:
        """A file that is missing, or that another process is still writing, only means one more check."""
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
            if path := self._path(use):
                stored = json.loads(path.read_bytes())
                return Verdict(stored["problem"], stored["difference"])
        return None

    def write(self, use: Use, verdict: Verdict) -> None:
        with contextlib.suppress(OSError):
            if verdict.lasting and (path := self._path(use)):
                path.write_text(json.dumps(verdict._asdict()))

    def advice(self, use: Use) -> str:
        path = self._path(use)
        return f". To check it again, delete {path}" if path and path.exists() else ""

    def _path(self, use: Use) -> Path | None:
        digest = hashlib.sha256(json.dumps([*self._setup, use]).encode()).hexdigest()[:16]
        return self._folder and self._folder / f"{use.kernel}-{digest}.json"
