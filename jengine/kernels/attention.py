"""The attention interface, and the choice of kernel for a device."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jengine import private_jax
from jengine.cards import Card
from jengine.errors import ConfigError
from jengine.kernels import blockwise, cudnn, cudnn_graph, cudnn_images, gate, hopper, transformer_engine
from jengine.kernels.spans import Spans

logger = logging.getLogger(__name__)
_CUDNN_WIDEST_ON_HOPPER = 256
# The widths of DeepSeek's keys and values, which are the only ones above 128 that cuDNN trains on a B200.
_LATENT_KEYS, _LATENT_VALUES = 192, 128
WINDOW_CHECK_NAME, SINKS_CHECK_NAME, IMAGES_CHECK_NAME = "cudnn-window", "cudnn-sinks", "cudnn-images"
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
    the last axis that the kernel takes (see `cudnn`), or None when its cost does not depend on the table's shape.

    `check_name` is the name under which a fast kernel is checked, and `packs` says whether that check covers packing.
    A kernel that is fast only on whole causal segments gives way to `for_spans`, if any, where a model needs more.
    One with a `value_dim` takes values of only that width, which is not that of its queries.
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
    images_on_cudnn: bool = False
    value_dim: int | None = None

    def without_packing(self) -> "Attention":
        """cuDNN runs unpacked Datums on more cards than packed ones, so they have a check of their own."""
        return dataclasses.replace(self, check_name=f"{self.check_name}-unpacked", packs=False)

    def variant_check_name(self, name: str) -> str:
        """The name under which cuDNN's windows or sinks are checked for this kernel."""
        return name if self.packs else f"{name}-unpacked"

    def workspace(self, tokens: int, features: int, key_heads: int = 1) -> int:
        """The most bytes that a call takes beside its arrays, in any micro-batch of up to `tokens` tokens a device.

        `features` are those of all query heads. `key_heads` are those that one device attends with.
        """
        if self.slot_counts is None:
            return 0
        cells = max(tokens, min(max(cudnn.PACKED_SLOTS) * tokens, cudnn.MOST_CELLS)) if self.packs else tokens
        in_turns = self.over_segments is not transformer_engine.attention
        return cudnn_graph.workspace(cells, features, key_heads if in_turns else 1)

    def apply(
        self, q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array, scale: float, window: int | None = None
    ) -> jax.Array:
        checks = [self.check_name] if window is None else [self.check_name, self.variant_check_name(WINDOW_CHECK_NAME)]
        if self.over_segments is None or not self._cudnn_allowed(checks, q, k, v, segments):
            return self.over_spans(q, k, v, Spans.causal(segments, len(q), window), scale)
        if segments.shape[1] == cudnn.BUCKET_SLOTS or (window is not None and window < len(q) // len(segments)):
            return cudnn.attention(q, k, v, segments, scale, window)
        return self.over_segments(q, k, v, segments, scale)

    def apply_for_sinks(
        self, q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array, scale: float, window: int | None = None
    ) -> tuple[jax.Array, jax.Array]:
        """As `apply`, and the log-sum-exp. Its gradient is right only where it does nothing but scale the output."""
        checks = [self.variant_check_name(SINKS_CHECK_NAME)]
        if self.over_segments is None or not self._cudnn_allowed(checks, q, k, v, segments):
            return self.with_logsumexp(q, k, v, Spans.causal(segments, len(q), window), scale)
        return cudnn.for_sinks(q, k, v, segments, scale, window)

    def within_images(self, q: jax.Array, k: jax.Array, v: jax.Array, spans: Spans, scale: float) -> jax.Array:
        """As `over_spans`, where each query sees all of its own run of patches."""
        suits = self.images_on_cudnn and q.shape == (len(k), q.shape[1], v.shape[2])
        if suits and q.shape[2] > cudnn_images.WIDEST:
            logger.warning("the encoder's attention runs on the slow blockwise kernel, because its heads are too wide")
        elif suits and gate.allows(IMAGES_CHECK_NAME, *_head_shape(q, k)):
            return cudnn_images.attention(q, k, v, spans, scale)
        return self.over_spans(q, k, v, spans, scale)

    def _cudnn_allowed(self, checks: list[str], q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array) -> bool:
        if not self.packs and segments.shape[1] not in (1, cudnn.BUCKET_SLOTS):
            return False  # Another engine packed this batch.
        if v.shape[2] != (self.value_dim or q.shape[2]):
            return False
        widths = _head_shape(q, k) if self.value_dim is None else (*_head_shape(q, k), self.value_dim)
        # A list, so that the trace at start-up asks for every check.
        answers = [gate.allows(name, *widths) for name in checks]
        return all(answers)


BLOCKWISE_CPU = Attention(
    "blockwise",
    functools.partial(blockwise.attention, block=64),
    with_logsumexp=functools.partial(blockwise.with_logsumexp, block=64),
    over_selection=functools.partial(blockwise.attention, block=64),
)
BLOCKWISE_GPU = Attention("blockwise", _PORTABLE)
# For heads that cuDNN does not take, on a card where it can still take those of a vision tower.
BLOCKWISE_BESIDE_CUDNN = dataclasses.replace(BLOCKWISE_GPU, images_on_cudnn=True)
CUDNN = Attention(
    "cuDNN",
    BLOCKWISE_GPU.over_spans,
    cudnn.attention,
    slot_counts=(1, *cudnn.PACKED_SLOTS, cudnn.BUCKET_SLOTS),
    check_name="cudnn-attention",
    images_on_cudnn=True,
)
# XLA gives keys and values one list of offsets, so these cannot be packed.
CUDNN_LATENT = dataclasses.replace(
    CUDNN.without_packing(), slot_counts=(1, cudnn.BUCKET_SLOTS), value_dim=_LATENT_VALUES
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
CUDNN_ON_HOPPER = dataclasses.replace(CUDNN, over_spans=_hopper_if_narrow, for_spans=HOPPER_WIDE, images_on_cudnn=False)


def attention_on(card: Card, head_dim: int, *, packing: bool = True) -> Attention:
    """What `choose_attention` gives on a card in bfloat16 with current libraries, for a plan made on any machine."""
    if _major(card) == 9:
        return _on_hopper(head_dim, packing)
    return BLOCKWISE_BESIDE_CUDNN if _width_obstacle(card, head_dim) else _on_cudnn(card, head_dim, packing)


def choose_attention(
    device: Any, dtype: jnp.dtype, head_dim: int, *, packing: bool, kernels: str = "auto"
) -> Attention:
    if kernels == "te":
        if obstacle := te_obstacle(device, dtype, head_dim, packing):
            raise ConfigError(f"kernels='te' runs attention on cuDNN, and {obstacle}")
        kernel = TRANSFORMER_ENGINE if packing else TRANSFORMER_ENGINE.without_packing()
    elif device.platform != "gpu":
        return BLOCKWISE_CPU
    elif hopper.serves(dtype, device) and head_dim <= hopper.WIDE_HEADS:
        return _on_hopper(head_dim, packing)
    elif obstacle := cudnn_obstacle(device, dtype, head_dim, packing and not _is_latent(device, head_dim)):
        logger.warning("attention runs on the slow blockwise kernel, because %s", obstacle)
        no_tower = hopper.serves(dtype, device) or cudnn_obstacle(device, dtype, cudnn_images.WIDEST, packing=True)
        return BLOCKWISE_GPU if no_tower else BLOCKWISE_BESIDE_CUDNN
    else:
        kernel = _on_cudnn(device, head_dim, packing)
    # Images are packed, whether or not Datums are.
    return dataclasses.replace(kernel, images_on_cudnn=False) if _packing_obstacle(device) else kernel


def _on_hopper(head_dim: int, packing: bool) -> Attention:
    if head_dim <= hopper.NARROW_HEADS:
        return HOPPER
    if head_dim <= _CUDNN_WIDEST_ON_HOPPER and head_dim % 8 == 0:
        return CUDNN_ON_HOPPER if packing else CUDNN_ON_HOPPER.without_packing()
    return HOPPER_WIDE if head_dim <= hopper.WIDE_HEADS else BLOCKWISE_GPU


def _on_cudnn(device: Any, head_dim: int, packing: bool) -> Attention:
    if _is_latent(device, head_dim):
        return CUDNN_LATENT
    return CUDNN if packing else CUDNN.without_packing()


def cudnn_obstacle(device: Any, dtype: jnp.dtype, head_dim: int, packing: bool) -> str | None:
    if _major(device) < 8:
        return f"cuDNN attention needs an NVIDIA GPU from Ampere on, not {device.device_kind}"
    if dtype != jnp.bfloat16:
        return f"cuDNN attention needs bfloat16, not {dtype}"
    return _width_obstacle(device, head_dim) or (_packing_obstacle(device) if packing else None)


def te_obstacle(device: Any, dtype: jnp.dtype, head_dim: int, packing: bool) -> str | None:
    if _is_latent(device, head_dim):
        return f"Transformer Engine is not given heads of {head_dim} on {device.device_kind}"
    if packing and _major(device) == 8:
        # It packs the log-sum-exp too, which cuDNN's backward pass refuses there.
        return "Transformer Engine packs only from Hopper on; use packing=False, or kernels='auto'"
    return cudnn_obstacle(device, dtype, head_dim, packing)


def _width_obstacle(device: Any, head_dim: int) -> str | None:
    widest = _CUDNN_WIDEST_ON_HOPPER if _major(device) == 9 else 128
    if (head_dim % 8 or head_dim > widest) and not _is_latent(device, head_dim):
        return f"cuDNN attention needs a head size of 8 to {widest} in steps of 8, not {head_dim}"
    return None


def _packing_obstacle(device: Any) -> str | None:
    if jax.__version_info__ < (0, 11, 2):
        # JAX 0.10.2 scales the key offsets by the number of query heads, which is silently wrong for grouped heads.
        return f"packed cuDNN attention needs JAX 0.11.2 or later, not {jax.__version__}; packing=False runs on cuDNN"
    # An RTX 50 runs Ampere's kernels.
    if _major(device) in (8, 12) and (version := private_jax.cudnn_version()) and version < (9, 18, 1):
        found = ".".join(map(str, version))
        return f"packed attention needs cuDNN 9.18.1 or later on this card, not {found}; packing=False runs on cuDNN"
    return None


def _is_latent(device: Any, head_dim: int) -> bool:
    return _major(device) == 10 and head_dim == _LATENT_KEYS


def _major(device: Any) -> int:
    """Of the compute capability of a device or a Card. 0 for any that is not NVIDIA's."""
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return int(major) if major.isdigit() else 0
