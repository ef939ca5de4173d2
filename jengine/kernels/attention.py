"""The attention interface, and the choice of kernel for a device."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jengine.errors import ConfigError
from jengine.kernels import blockwise, cudnn, gate, hopper, transformer_engine
from jengine.kernels.spans import Spans

logger = logging.getLogger(__name__)
_CUDNN_WIDEST_ON_HOPPER = 256
WIDE_CHECK_NAME, INDEXED_CHECK_NAME = "hopper-wide-attention", "hopper-indexed-attention"
_PORTABLE = functools.partial(blockwise.attention, block=1024)
_PORTABLE_WITH_LOGSUMEXP = functools.partial(blockwise.with_logsumexp, block=1024)


@dataclasses.dataclass(frozen=True)
class Attention:
    """Attention kernels over [tokens, heads, head_dim] arrays, with fewer key heads allowed.

    `over_spans(q, k, v, spans, scale)` lets each query see a run of keys, and there may be more keys than queries.
    `with_logsumexp` does the same, and also gives the [tokens, heads] log-sum-exp of the scores, with its gradient.
    `over_selection(q, k, v, spans, scale, selection)` also leaves out keys within a span; see `indexer.select`.

    `apply(q, k, v, segments, scale, window)` is causal within packed segments, and a query sees at most `window` keys,
    its own among them. `segments` is [rows, slots]: the lengths of consecutive segments, longest first and 0 where
    unused, that cover every token, padding included. None is longer than tokens / rows. `slot_counts` are the sizes of
    the last axis that the kernel takes, or None when its cost does not depend on the table's shape.

    `check_name` is the name under which a fast kernel is checked, and `packs` says whether that check covers packing.
    A kernel that is fast only on whole causal segments gives way to `for_spans`, if any, where a model needs more.
    """

    name: str
    over_spans: Callable[[jax.Array, jax.Array, jax.Array, Spans, float], jax.Array]
    over_segments: Callable[[jax.Array, jax.Array, jax.Array, jax.Array, float], jax.Array] | None = None
    slot_counts: tuple[int, ...] | None = None
    check_name: str = ""
    packs: bool = True
    with_logsumexp: Callable[..., tuple[jax.Array, jax.Array]] = _PORTABLE_WITH_LOGSUMEXP
    for_spans: "Attention | None" = None
    over_selection: Callable[..., jax.Array] = _PORTABLE

    def without_packing(self) -> "Attention":
        """cuDNN runs unpacked Datums on more cards than packed ones, so they have a check of their own."""
        return dataclasses.replace(self, check_name=f"{self.check_name}-unpacked", packs=False)

    def workspace(self, tokens: int, features: int) -> int:
        """The most bytes that a call takes beside its arrays: cuDNN gives each slot float32 queries of a whole row."""
        if self.slot_counts is None:
            return 0
        return 4 * (max(self.slot_counts) if self.packs else 1) * tokens * features

    def apply(
        self, q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array, scale: float, window: int | None = None
    ) -> jax.Array:
        checked_layout = self.packs or segments.shape[1] == 1
        if self.over_segments is not None and checked_layout and gate.allows(self.check_name, *_head_shape(q, k)):
            if window is None or window >= len(q) // len(segments):
                return self.over_segments(q, k, v, segments, scale)
            logger.warning("attention runs on the slow blockwise kernel, because Datums may outgrow its window")
        return self.over_spans(q, k, v, Spans.causal(segments, len(q), window), scale)


BLOCKWISE_CPU = Attention(
    "blockwise",
    functools.partial(blockwise.attention, block=64),
    with_logsumexp=functools.partial(blockwise.with_logsumexp, block=64),
    over_selection=functools.partial(blockwise.attention, block=64),
)
BLOCKWISE_GPU = Attention("blockwise", _PORTABLE)
# cuDNN's time and workspace grow with the slots.
CUDNN = Attention(
    "cuDNN", BLOCKWISE_GPU.over_spans, cudnn.attention, slot_counts=(1, 4, 16, 32), check_name="cudnn-attention"
)
TRANSFORMER_ENGINE = dataclasses.replace(
    CUDNN, name="Transformer Engine", over_segments=transformer_engine.attention, check_name="te-attention"
)


def _head_shape(q: jax.Array, k: jax.Array) -> tuple[int, int, int]:
    return q.shape[1], k.shape[1], q.shape[2]


def _hopper_allows(check_name: str, q: jax.Array, k: jax.Array) -> bool:
    """The kernel for wide heads has one check, which covers the log-sum-exp too."""
    name = check_name if q.shape[2] <= hopper.NARROW_HEADS else WIDE_CHECK_NAME
    return q.shape[2] <= hopper.WIDE_HEADS and gate.allows(name, *_head_shape(q, k))


def _hopper(q: jax.Array, k: jax.Array, v: jax.Array, spans: Spans, scale: float) -> jax.Array:
    if _hopper_allows(HOPPER.check_name, q, k):
        return hopper.load("attention").attention(q, k, v, spans, scale)[0]
    return BLOCKWISE_GPU.over_spans(q, k, v, spans, scale)


def _hopper_with_logsumexp(q: jax.Array, k: jax.Array, v: jax.Array, spans: Spans, scale: float) -> Any:
    if _hopper_allows("hopper-logsumexp", q, k):
        return hopper.load("attention").attention(q, k, v, spans, scale)
    return BLOCKWISE_GPU.with_logsumexp(q, k, v, spans, scale)


def _hopper_over_selection(
    q: jax.Array, k: jax.Array, v: jax.Array, spans: Spans, scale: float, selection: jax.Array
) -> jax.Array:
    if q.shape[2] <= hopper.WIDE_HEADS and gate.allows(INDEXED_CHECK_NAME, *_head_shape(q, k)):
        return hopper.load("attention").attention(q, k, v, spans, scale, selection)[0]
    return BLOCKWISE_GPU.over_selection(q, k, v, spans, scale, selection)


def _hopper_if_narrow(q: jax.Array, k: jax.Array, v: jax.Array, spans: Spans, scale: float) -> jax.Array:
    """For the encoder of a model on cuDNN, whose start then need not check the kernel for wide heads."""
    return (_hopper if q.shape[2] <= hopper.NARROW_HEADS else BLOCKWISE_GPU.over_spans)(q, k, v, spans, scale)


HOPPER = Attention(
    "Hopper",
    _hopper,
    check_name="hopper-attention",
    with_logsumexp=_hopper_with_logsumexp,
    over_selection=_hopper_over_selection,
)
HOPPER_WIDE = dataclasses.replace(HOPPER, check_name=WIDE_CHECK_NAME)
# cuDNN makes fewer products than the kernel for wide heads, so it takes those that are plainly causal.
CUDNN_ON_HOPPER = dataclasses.replace(CUDNN, over_spans=_hopper_if_narrow, for_spans=HOPPER_WIDE)


def attention_on_h100(head_dim: int, *, packing: bool = True) -> Attention:
    """What `choose_attention` gives there in bfloat16, for a plan that is made on any machine."""
    if head_dim <= hopper.NARROW_HEADS:
        return HOPPER
    if head_dim <= _CUDNN_WIDEST_ON_HOPPER and head_dim % 8 == 0:
        return CUDNN_ON_HOPPER if packing else CUDNN_ON_HOPPER.without_packing()
    return HOPPER_WIDE if head_dim <= hopper.WIDE_HEADS else BLOCKWISE_GPU


def choose_attention(
    device: Any, dtype: jnp.dtype, head_dim: int, *, packing: bool, kernels: str = "auto"
) -> Attention:
    if kernels == "te":
        if obstacle := cudnn_obstacle(device, dtype, head_dim, packing):
            raise ConfigError(f"kernels='te' runs attention on cuDNN, and {obstacle}")
        return TRANSFORMER_ENGINE if packing else TRANSFORMER_ENGINE.without_packing()
    if device.platform != "gpu":
        return BLOCKWISE_CPU
    if hopper.serves(dtype, device) and head_dim <= hopper.WIDE_HEADS:
        return attention_on_h100(head_dim, packing=packing)
    if obstacle := cudnn_obstacle(device, dtype, head_dim, packing):
        logger.warning("attention runs on the slow blockwise kernel, because %s", obstacle)
        return BLOCKWISE_GPU
    return CUDNN if packing else CUDNN.without_packing()


def cudnn_obstacle(device: Any, dtype: jnp.dtype, head_dim: int, packing: bool) -> str | None:
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    if not major.isdigit() or int(major) < 8:
        return f"cuDNN attention needs an NVIDIA GPU from Ampere on, not {device.device_kind}"
    if dtype != jnp.bfloat16:
        return f"cuDNN attention needs bfloat16, not {dtype}"
    widest = _CUDNN_WIDEST_ON_HOPPER if major == "9" else 128
    if head_dim % 8 or head_dim > widest:
        return f"cuDNN attention needs a head size of 8 to {widest} in steps of 8, not {head_dim}"
    if packing and int(major) < 9:
        return "packed cuDNN attention needs a GPU from Hopper on; packing=False runs on cuDNN"
    if packing and jax.__version_info__ < (0, 11, 2):
        # JAX 0.10.2 scales the key offsets by the number of query heads, which is silently wrong for grouped heads.
        return f"packed cuDNN attention needs JAX 0.11.2 or later, not {jax.__version__}"
    return None
