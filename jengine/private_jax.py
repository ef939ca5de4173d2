"""Every private JAX name that jengine needs. Each is imported on use, so a JAX that moves one breaks only that use."""

from typing import Any


def coordinator() -> Any:
    """The client of the key-value store that `jax.distributed.initialize` connects to."""
    from jax._src import distributed

    return distributed.global_state.client


def cudnn_attention() -> Any:
    """The module of cuDNN's attention. `jax.nn.dot_product_attention` does not pass on its packed layout."""
    from jax._src.cudnn import fused_attention_stablehlo

    return fused_attention_stablehlo


def cudnn_version() -> tuple[int, ...] | None:
    """Of the cuDNN that JAX has loaded. None without one, as when a program is only lowered for a card."""
    try:
        number = cudnn_attention().check_cudnn_version()
    except RuntimeError:
        return None
    return number // 10000, number // 100 % 100, number % 100


def cudnn_forward(q: Any, k: Any, v: Any, **settings: Any) -> Any:
    """The output and the log-sum-exp. See `_bind_cudnn`."""
    from jax._src.cudnn.fused_attention_stablehlo import _dot_product_attention_fwd_p_wrapper as primitive

    return _bind_cudnn(primitive, (q, k, v), (), is_training=True, **settings)


def cudnn_backward(q: Any, k: Any, v: Any, logsumexp: Any, out: Any, d_out: Any, **settings: Any) -> Any:
    """The gradients of `q`, `k` and `v`. See `_bind_cudnn`."""
    from jax._src.cudnn.fused_attention_stablehlo import _dot_product_attention_bwd_p_wrapper as primitive

    return _bind_cudnn(primitive, (q, k, v), (logsumexp, out, d_out), **settings)


def _bind_cudnn(primitive: Any, qkv: Any, saved: Any, *, causal: bool, window: Any, ragged: Any, **more: Any) -> Any:
    """Over [rows, row, heads, head_dim] arrays. `ragged` is None, or the lengths and the offsets of segments.

    JAX's own function refuses packing before Hopper, which cuDNN allows, and has no backward pass to call by itself.
    """
    import jax

    fused, unused = cudnn_attention(), jax.numpy.zeros(0, qkv[0].dtype)
    lengths, offsets = ragged or (unused, unused)
    masks = ("NO_MASK", "CAUSAL") if ragged is None else ("PADDING", "PADDING_CAUSAL")
    if jax.__version_info__ >= (0, 12):
        more["score_mod"] = None
    return primitive.bind(
        *(*qkv, unused, lengths, lengths, offsets, offsets, unused, unused, *saved),  # No bias, and no pages.
        seed=0,
        dropout_rate=0.0,
        variadic_args=(False, False),
        mask_type=fused.MaskType[masks[causal]],
        layout=fused.AttentionLayout.BTNH.value,
        sliding_window_length=window,
        **more,
    )
