"""cuDNN's documented behaviour on a CPU, behind JAX's own conversion of the lengths and offsets.

What cuDNN leaves undefined is NaN. The backward pass reads the output and the log-sum-exp that it is given.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jengine import private_jax


class Call(NamedTuple):
    backward: bool
    queries: tuple[int, ...]  # [rows, row, heads, head_dim]
    slots: int
    window: int | None


def install(monkeypatch):
    """Returns the list of the calls that are traced from now on."""
    fused, calls = private_jax.cudnn_attention(), []

    def bind(backward, q, k, v, bias, q_lengths, kv_lengths, q_offsets, kv_offsets, _, __, *saved, **settings):
        ragged = q_offsets.ndim == 2
        tables = (q_lengths, kv_lengths, q_offsets, kv_offsets) if ragged else (None,) * 4
        fused.check_layout(q, k, v, None, *tables, None, None, fused.AttentionLayout(settings["layout"]))
        assert fused.has_padding(settings["mask_type"]) == ragged and not bias.size
        rows, row, heads, width = q.shape
        if ragged:
            assert q_lengths.shape[1] > 1 and v.shape == k.shape  # Keys and values share their offsets.
            sizes, _, offsets, _ = fused._fix_seqlen_offsets(*tables, q, k)
            sizes = jnp.minimum(sizes.ravel(), row)
            starts = offsets.ravel()[: len(sizes)] // (heads * width)
        else:
            starts, sizes = jnp.arange(rows) * row, jnp.full(rows, row)
        calls.append(Call(backward, q.shape, len(sizes) // rows, settings["sliding_window_length"]))
        return _attend(starts, sizes, settings, q, k, v, *saved)

    check_layout = fused.check_layout

    def in_half_precision(q, k, v, *others):
        check_layout(*(jax.ShapeDtypeStruct(x.shape, jnp.bfloat16) for x in (q, k, v)), *others)

    monkeypatch.setattr(fused, "check_layout", in_half_precision)
    monkeypatch.setattr(fused._dot_product_attention_fwd_p_wrapper, "bind", lambda *x, **y: bind(False, *x, **y))
    monkeypatch.setattr(fused._dot_product_attention_bwd_p_wrapper, "bind", lambda *x, **y: bind(True, *x, **y))
    return calls


def _attend(starts, sizes, settings, q, k, v, *saved):
    rows, row, heads, _ = q.shape
    token = jnp.arange(rows * row)
    inside = (starts[None] <= token[:, None]) & (token[:, None] < (starts + sizes)[None])
    segment, defined = inside.argmax(axis=1), inside.any(axis=1)
    behind = token[:, None] - token[None]
    visible = (segment[:, None] == segment[None]) & defined[:, None] & defined[None]
    if "CAUSAL" in settings["mask_type"].name:
        visible &= behind >= 0
    if settings["sliding_window_length"]:
        visible &= behind < settings["sliding_window_length"]

    def read(x):
        x = x.reshape(len(token), *x.shape[2:]).astype(jnp.float32).repeat(heads // x.shape[2], axis=1)
        return jnp.where(defined[:, None, None], x, 0)

    def write(x, key_heads):
        x = x.reshape(len(token), key_heads, -1, x.shape[2]).sum(axis=2)
        return jnp.where(defined[:, None, None], x, jnp.nan).reshape(rows, row, key_heads, -1).astype(q.dtype)

    scores = jnp.where(visible[None], settings["scale"] * jnp.einsum("qhd,khd->hqk", read(q), read(k)), -1e30)
    if not saved:
        out = jnp.einsum("hqk,khd->qhd", jax.nn.softmax(scores), read(v))
        by_slot = jax.nn.logsumexp(scores, axis=2).T.at[starts[:, None] + jnp.arange(row)[None]].get(mode="clip")
        by_slot = jnp.where((jnp.arange(row)[None] < sizes[:, None])[..., None], by_slot, jnp.nan)
        return write(out, heads), by_slot.swapaxes(1, 2)
    by_slot, out, d_out = saved
    assert by_slot.shape == (len(sizes), heads, row)
    logsumexp = by_slot[segment, :, token - starts[segment]].T
    p = jnp.where(visible[None], jnp.exp(scores - logsumexp[..., None]), 0)
    dp = jnp.einsum("qhd,khd->hqk", read(d_out), read(v))
    # This is d_out · out, in a form that cancels `dp` exactly for a query with one key, as the reference does.
    moved = read(out) - jnp.einsum("hqk,khd->qhd", p, read(v))
    expected = (p * dp).sum(axis=2) + (moved * read(d_out)).sum(axis=2).T
    ds = settings["scale"] * p * (dp - expected[..., None])
    return (
        write(jnp.einsum("hqk,khd->qhd", ds, read(k)), heads),
        write(jnp.einsum("hqk,qhd->khd", ds, read(q)), k.shape[2]),
        write(jnp.einsum("hqk,qhd->khd", p, read(d_out)), k.shape[2]),
    )
