"""A small case for each fast kernel, forwards and, if it trains, backwards.

A case calls the function that a model would call, so the gate decides whether it runs on the kernel or on its twin.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jengine.kernels import (
    chunks,
    cudnn,
    delta_rule,
    experts,
    fp8,
    fp8_grouped,
    fp8_mlp,
    grouped,
    indexer,
    jla,
    paged,
    state_space,
    transformer_engine,
)
from jengine.kernels.attention import (
    CUDNN,
    CUDNN_LATENT,
    HOPPER,
    HOPPER_WIDE,
    IMAGES_CHECK_NAME,
    INDEXED_CHECK_NAME,
    SINKS_CHECK_NAME,
    TRANSFORMER_ENGINE,
    WINDOW_CHECK_NAME,
    Attention,
)
from jengine.kernels.grouped import Groups, Tiling
from jengine.kernels.low_rank import LowRank
from jengine.kernels.mlp import ADAPTED_CHECK_NAMES, CHECK_NAMES, Gate, adapted_mlp, gated_mlp
from jengine.kernels.noise import Noise
from jengine.kernels.norm import rms_norm, rms_norm_and_residual
from jengine.kernels.routes import sum_rows
from jengine.kernels.spans import Spans

Results = dict[str, jax.Array]
_EPS = 0.01
_WINDOW = 77


class Kernel(NamedTuple):
    """`case(noise, tokens, *widths)` gives results, each to match within `tolerance` of its largest entry."""

    case: Callable[..., Results]
    tokens: int  # Enough that a multiprocessor takes several tiles in turn.
    tolerance: float = 2**-6


def _with_gradients(function: Callable[..., jax.Array], noise: Noise, **inputs: jax.Array) -> Results:
    output, pull_back = jax.vjp(function, *inputs.values())
    gradients = pull_back(noise.activation(*output.shape).astype(output.dtype))
    return {"the output": output} | {f"the gradient of {name}": x for name, x in zip(inputs, gradients, strict=True)}


def _awkward_spans(keys: int) -> Spans:
    """Datums of odd lengths, one of them within a window, and an image that attends both ways.

    A run of the queries is left out, as under context parallelism.
    """
    lengths = [2 * keys // 5, 1, 7, 65, keys // 5]
    owner = np.repeat(np.arange(6), [*lengths, keys - sum(lengths)])
    windowed, image = owner == 4, owner == 5
    first, last = np.searchsorted(owner, owner), np.arange(keys)
    first[windowed] = np.maximum(first, last - 76)[windowed]
    last[image] = keys - 1
    queries = np.r_[: keys // 8, keys // 4 : keys]
    return Spans(jnp.asarray(first[queries]), jnp.asarray(last[queries]))


def _awkward_segments(tokens: int) -> jax.Array:
    """Two rows of packed Datums, of which the second lies across both rows. See `Attention`."""
    long, short = [7 * tokens // 16, tokens // 3], [65, 17, 7, 1]
    return jnp.array([*long, tokens - sum(long + short), *short, 0]).reshape(2, 4)


def _attention_inputs(noise: Noise, queries: int, keys: int, heads: int, key_heads: int, width: int) -> Results:
    q = noise.activation(queries, heads, width)
    return {"q": q, "k": noise.activation(keys, key_heads, width), "v": noise.activation(keys, key_heads, width)}


def _over_spans(noise: Noise, tokens: int, heads: int, key_heads: int, width: int) -> Results:
    spans = _awkward_spans(tokens)
    inputs = _attention_inputs(noise, len(spans.first), tokens, heads, key_heads, width)
    return _with_gradients(lambda q, k, v: HOPPER.over_spans(q, k, v, spans, width**-0.5), noise, **inputs)


def _with_logsumexp(noise: Noise, tokens: int, heads: int, key_heads: int, width: int) -> Results:
    """The log-sum-exp is one more feature of each head, scaled to about the size of the others."""
    spans = _awkward_spans(tokens)

    def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        out, logsumexp = HOPPER.with_logsumexp(q, k, v, spans, width**-0.5)
        return jnp.concatenate([out, logsumexp[..., None] / 2], axis=2, dtype=jnp.float32)

    return _with_gradients(attend, noise, **_attention_inputs(noise, len(spans.first), tokens, heads, key_heads, width))


def _over_selection(noise: Noise, tokens: int, heads: int, key_heads: int, width: int) -> Results:
    """A query sees the last key of its span and a third of the others. In some blocks of keys it sees none."""
    spans = _awkward_spans(tokens)
    keys, queries = jnp.indices((tokens, len(spans.first)))
    seen = (noise.weight(*keys.shape) > 0.4) & ((keys // 64 + queries) % 5 > 0) | (keys == spans.last[None])
    attend = functools.partial(HOPPER.over_selection, spans=spans, scale=width**-0.5, selection=indexer.packed(seen))
    return _with_gradients(attend, noise, **_attention_inputs(noise, len(spans.first), tokens, heads, key_heads, width))


def _in_each_layout(attend: Callable[..., jax.Array], packs: bool, noise: Noise, inputs: Results) -> Results:
    """An engine that packs also makes micro-batches with one Datum a row, which take other graphs."""
    tokens = len(inputs["q"])
    length = cudnn.bucket_lengths(tokens, 2)[-1]
    bucket = np.where(np.arange(2 * cudnn.BUCKET_SLOTS) < tokens // length, length, 0).reshape(2, -1)
    layouts = {"unpacked": jnp.full((2, 1), tokens // 2), "in a bucket": jnp.asarray(bucket)}
    if packs:
        layouts["packed"] = _awkward_segments(tokens)
    results: Results = {}
    for layout, segments in layouts.items():
        found = _with_gradients(functools.partial(attend, segments=segments), noise, **inputs)
        results |= {f"{name}, {layout},": x for name, x in found.items()}
    return results


def _over_segments(attention: Attention, window: int | None, noise: Noise, tokens: int, *widths: int) -> Results:
    """The widths are the heads, the key heads and a head's, and then the values' if that differs."""
    heads, key_heads, width, *of_values = widths
    inputs = _attention_inputs(noise, tokens, tokens, heads, key_heads, width)
    if of_values:
        attention, inputs["v"] = CUDNN_LATENT, inputs["v"][:, :, : of_values[0]]
    attend = functools.partial(attention.apply, scale=width**-0.5, window=window)
    return _in_each_layout(attend, attention.packs, noise, inputs)


def _with_sinks(attention: Attention, noise: Noise, tokens: int, heads: int, key_heads: int, width: int) -> Results:
    """Without a window and with one. Each sink takes about half of a typical query's attention."""

    def attend(q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array) -> jax.Array:
        outs = []
        for window, sink in ((None, 6.0), (_WINDOW, 4.0)):
            out, logsumexp = attention.apply_for_sinks(q, k, v, segments, width**-0.5, window)
            outs.append(out * jax.nn.sigmoid(logsumexp - sink)[..., None])
        return jnp.concatenate(outs, axis=1)

    inputs = _attention_inputs(noise, tokens, tokens, heads, key_heads, width)
    return _in_each_layout(attend, attention.packs, noise, inputs)


def _within_images(noise: Noise, tokens: int, heads: int, key_heads: int, width: int) -> Results:
    """Images of several classes of size in no order, and lone patches."""
    ends = np.append(np.cumsum([65, 2 * tokens // 5, 1, 7, tokens // 8, 33, 32, tokens // 5, 1]), tokens)
    sizes = np.diff(ends, prepend=0)
    spans = Spans(jnp.asarray(np.repeat(ends - sizes, sizes)), jnp.asarray(np.repeat(ends - 1, sizes)))
    attend = functools.partial(CUDNN.within_images, spans=spans, scale=width**-0.5)
    return _with_gradients(attend, noise, **_attention_inputs(noise, tokens, tokens, heads, key_heads, width))


def _over_pages(noise: Noise, tokens: int, heads: int, key_heads: int, width: int, value_width: int) -> Results:
    """Decoding and prefill: a long row, one that shares its first page, a window, a row of one token and an idle one.

    The pages are in no order, and the places that nothing sees hold NaN.
    """
    begins, ends = np.array([[0], [0], [37], [0], [0]]), np.array([[tokens], [paged.PAGE + 7], [140], [1], [0]])
    columns = -(-max(tokens, 140) // paged.PAGE)
    table = np.random.default_rng(0).permutation(len(ends) * columns).reshape(-1, columns)
    places = np.arange(columns * paged.PAGE)
    filled = np.zeros((table.size, 1, paged.PAGE, 1), bool)
    filled[table.ravel()] = ((begins <= places) & (places < ends)).reshape(filled.shape)
    table[1, 0] = table[0, 0]
    keys, values = (
        jnp.where(filled, noise.activation(table.size, key_heads, paged.PAGE, x), jnp.nan) for x in (width, value_width)
    )
    results: Results = {}
    for name, own in (
        ("decoding", ends - 1),
        ("prefill", (ends - 1) // paged.PAGE * paged.PAGE + places[: paged.PAGE]),
    ):
        q = noise.activation(*own.shape, heads, width, std=2)
        first, last = np.where(begins > 0, np.maximum(begins, own - 96), 0), np.where(own < ends, own, -1)
        bounds = jnp.asarray(first), jnp.asarray(last)
        out, logsumexp = paged.paged_attention(q, keys, values, jnp.asarray(table), *bounds, width**-0.5)
        results |= {f"the output of {name}": out, f"the log-sum-exp of {name}": logsumexp}
    return results


def _norm(noise: Noise, tokens: int, width: int) -> Results:
    def every_form(x: jax.Array, weight: jax.Array) -> jax.Array:
        normed, residual = rms_norm_and_residual(x, weight, _EPS)
        return jnp.stack([normed, residual, rms_norm(x, weight, _EPS), rms_norm(x, weight, _EPS, offset=1.0)])

    return _with_gradients(every_form, noise, x=noise.activation(tokens, width, std=0.25), weight=noise.weight(width))


def _rotated_norm(noise: Noise, tokens: int, width: int) -> Results:
    angles = noise.weight(tokens, 1, width // 2, std=4)
    signed = jnp.stack([-angles, angles], axis=2)
    norm = functools.partial(rms_norm, eps=_EPS, rotation=(jnp.cos(signed), jnp.sin(signed)))
    return _with_gradients(norm, noise, x=noise.activation(tokens, 3, width, std=0.25), weight=noise.weight(width))


def _mlp(activation: Gate, noise: Noise, tokens: int, width: int, inner: int) -> Results:
    gate, up = (noise.weight(inner, width, std=2 * width**-0.5) for _ in range(2))
    down = noise.weight(width, inner, std=inner**-0.5)
    return _with_gradients(
        functools.partial(gated_mlp, activation=activation),
        noise,
        x=noise.activation(tokens, width),
        gate=gate,
        up=up,
        down=down,
    )


def _adapted_mlp(activation: Gate, noise: Noise, tokens: int, width: int, inner: int) -> Results:
    """The gate's and the up projection's ranks take two steps of the kernel. Each update is as large as its weight."""
    shapes = {"gate": (inner, width, 16), "up": (inner, width, 56), "down": (width, inner, 8)}
    weights = [noise.weight(rows, columns, std=columns**-0.5) for rows, columns, _ in shapes.values()]
    factors = {}
    for name, (rows, columns, rank) in shapes.items():
        factors[f"{name}'s A"] = noise.weight(rank, columns, std=columns**-0.5)
        factors[f"{name}'s B"] = noise.weight(rows, rank, std=0.5 * rank**-0.5)

    def mlp(x: jax.Array, *factors: jax.Array) -> jax.Array:
        updates = [LowRank(a, b, 2.0) for a, b in zip(factors[::2], factors[1::2], strict=True)]
        return adapted_mlp(x, weights, updates, activation)

    return _with_gradients(mlp, noise, x=noise.activation(tokens, width), **factors)


def _grouped(noise: Noise, tokens: int, width: int, inner: int, up_rows: int | None = None) -> Results:
    """An expert with one tile, one with no rows, and one with the rest. With `up_rows` they have no gate."""
    x, dy, scales = noise.activation(tokens, width), noise.activation(tokens, width), noise.weight(tokens, 1)
    gate_up, down = noise.weight(3, up_rows or 2 * inner, width, std=width**-0.5), noise.weight(3, width, inner)
    activation = experts.silu_gated if up_rows is None else experts.relu_squared
    weights = experts.Experts(gate_up.astype(x.dtype), down.astype(x.dtype), activation=activation)
    tiling = Tiling.choose(256, weights.widths, x.dtype)
    groups = Groups.ending_at(jnp.array([tiling.rows, tiling.rows, tokens]), tiling)
    projected = experts.project(x, weights, groups)
    # One gradient is written, and the other is added to an accumulator.
    totals = {"down": noise.weight(*down.shape, std=8)}
    dx, d_scales, d_weights = experts.gradients(x, projected, scales, dy, weights, groups, totals=totals)
    return {
        "the output": experts.finish(projected, scales, weights, groups),
        "the gradient of x": dx,
        "the gradient of the routing weights": d_scales,
        "the gradient of gate_up": d_weights.gate_up,
        "the gradient of down": d_weights.down,
    }


def _batched(noise: Noise, tokens: int, narrow: int, wide: int) -> Results:
    """A group with one tile, one with no rows, one with the rest, and a last tile that is not in use."""
    tiling = Tiling(128, on_hopper=False, batched=True)
    used = (tokens // tiling.rows - 1) * tiling.rows
    groups = Groups.ending_at(jnp.array([tiling.rows, tiling.rows, used]), tiling)
    x, y = (noise.activation(tokens, width).at[used:].set(jnp.nan) for width in (narrow, wide))
    weights = noise.activation(3, wide, narrow)
    return {
        "the product": grouped.matmul(y, weights, groups, transposed=False)[:used],
        "the transposed product": grouped.matmul(x, weights, groups, transposed=True)[:used],
        "the weights' gradient": grouped.outer(y, x, groups),
    }


def _fp8_grouped(noise: Noise, tokens: int, narrow: int, wide: int) -> Results:
    """The groups of `_batched`, and a matrix's three products with the matrix either way round."""
    tiling = Tiling(grouped.HOPPER_TILE, on_hopper=False)
    used = tokens - tiling.rows
    groups = Groups.ending_at(jnp.array([tiling.rows, tiling.rows, used]), tiling)

    def rounded(x: jax.Array, scale: float, into: jnp.dtype) -> fp8.Scaled:
        return fp8.Scaled(fp8.cast(x, jnp.float32(scale), into), jnp.float32(scale))

    results: Results = {}
    for name, inputs, outputs, adds in (("widening", narrow, wide, False), ("narrowing", wide, narrow, True)):
        x, dy = (noise.activation(tokens, width).at[used:].set(jnp.nan) for width in (inputs, outputs))
        matmul = functools.partial(fp8_grouped.matmul, groups=groups, dtype=x.dtype)
        rows, d_rows = rounded(x, 2.0**-5, fp8.E4M3), rounded(dy, 2.0**-12, fp8.E5M2)
        weights = rounded(noise.weight(3, outputs, inputs), 2.0**-6, fp8.E4M3)
        total = noise.weight(3, outputs, inputs, std=8) if adds else None
        results |= {
            f"the {name} product": matmul(rows, weights, transposed=True)[:used],
            f"the {name} input's gradient": matmul(d_rows, weights, transposed=False)[:used],
            f"the {name} weights' gradient": fp8_grouped.outer(d_rows, rows, groups, x.dtype, total),
        }
    return results


def _rows(noise: Noise, tokens: int, width: int, terms: int) -> Results:
    """The backward pass is the same kernel. Some indices lie past the end, as those of padding do."""
    index = np.random.default_rng(0).integers(9 * tokens // 8, size=(3 * tokens // 4, terms))
    return {"the output": sum_rows(noise.activation(tokens, width), jnp.asarray(index))}


def _awkward_starts(tokens: int) -> jax.Array:
    """Datums begin at a chunk's edge and within chunks."""
    return jnp.asarray(np.isin(np.arange(tokens), np.cumsum([0, chunks.CHUNK, 1, 7, 65, tokens // 5])))


def _log_decay(noise: Noise, tokens: int, heads: int) -> jax.Array:
    """The first head hardly forgets, and the last soon does."""
    return -jnp.geomspace(1e-3, 2, heads)[None] * jax.nn.softplus(noise.weight(tokens, heads))


def _delta_rule(noise: Noise, tokens: int, key_heads: int, heads: int, key_dim: int, value_dim: int) -> Results:
    q, k = (noise.activation(tokens, key_heads, key_dim) for _ in range(2))
    v, beta = noise.activation(tokens, heads, value_dim), jax.nn.sigmoid(noise.weight(tokens, heads))

    def mix(*inputs: jax.Array) -> jax.Array:
        return delta_rule.over_datums(_awkward_starts(tokens), delta_rule.DeltaInputs(*inputs))

    return _with_gradients(mix, noise, q=q, k=k, v=v, log_decay=_log_decay(noise, tokens, heads), beta=beta)


def _state_space(noise: Noise, tokens: int, groups: int, heads: int, state_size: int, head_dim: int) -> Results:
    q, k = (noise.activation(tokens, groups, state_size) for _ in range(2))
    v = noise.activation(tokens, heads, head_dim)

    def mix(*inputs: jax.Array) -> jax.Array:
        return state_space.over_datums(_awkward_starts(tokens), state_space.StateSpaceInputs(*inputs))

    return _with_gradients(mix, noise, q=q, k=k, v=v, log_decay=_log_decay(noise, tokens, heads))


def _fp8_linear(recipe: fp8.Recipe, noise: Noise, tokens: int, outputs: int, inputs: int) -> Results:
    scales = jnp.array([2.0**-5, 2.0**-6, 2.0**-12])

    def linear(x: jax.Array, weight: jax.Array) -> jax.Array:
        fixed = jax.lax.stop_gradient(x)
        rounded = fp8.Fp8Tensor.of(fixed, fp8.largest(fixed), scales[fp8.INPUT], fp8.E4M3)
        return fp8.linear(recipe, False, x, rounded, weight, scales)

    return _with_gradients(linear, noise, x=noise.activation(tokens, inputs), weight=noise.weight(outputs, inputs))


def _fp8_cast(noise: Noise, tokens: int, width: int) -> Results:
    """Both types saturate, and the largest values are in padding."""
    real = jnp.arange(tokens) % 7 > 0
    x, results = noise.activation(tokens, width) * jnp.where(real, 1, 4)[:, None], {}
    for name, dtype, scale in (("e4m3", fp8.E4M3, 2.0**-7), ("e5m2", fp8.E5M2, 2.0**-14)):
        rounded = fp8.round_to(dtype, fp8.Recipe(True, fp8.product), x, real, jnp.float32(scale))
        by_token, axis = rounded.by_token(dtype)
        results[f"the {name} cast"] = rounded.read(dtype).values.astype(jnp.float32)
        results[f"its {name} transpose"] = jnp.moveaxis(by_token.values.astype(jnp.float32), axis, 1)
        results[f"the maximum before {name}"] = rounded.maximum
    return results


def _fp8_mlp(activation: Gate, noise: Noise, tokens: int, width: int, inner: int) -> Results:
    """In place of their gradient, the scales get the maxima."""
    gate, up = (noise.weight(inner, width, std=width**-0.5) for _ in range(2))
    down, real = noise.weight(width, inner, std=inner**-0.5), jnp.ones(tokens, bool)

    def mlp(x: jax.Array, scales: jax.Array, *weights: jax.Array) -> jax.Array:
        recipe = fp8.Recipe(True, fp8.product)
        return fp8_mlp.gated_mlp(recipe, False, x, real, list(weights), list(scales), activation)

    scales = jnp.tile(jnp.array([[2.0**-4, 2.0**-9, 2.0**-10]]), (3, 1))
    return _with_gradients(mlp, noise, x=noise.activation(tokens, width), scales=scales, gate=gate, up=up, down=down)


def _on_cudnn(name: str, case: Callable[..., Results], *settings: Any) -> tuple[str, Kernel]:
    return name, Kernel(functools.partial(case, *settings), 2048, 2e-2)


def _in_fp8(recipe: fp8.Recipe) -> tuple[str, Kernel]:
    # The forward product has a narrow accumulator, whose error grows with the width. This is e4m3's own rounding.
    return recipe.check_name, Kernel(functools.partial(_fp8_linear, recipe), 512, 2**-4)


_CUDNN, _TRANSFORMER_ENGINE = ((x, x.without_packing()) for x in (CUDNN, TRANSFORMER_ENGINE))
KERNELS = {
    HOPPER.check_name: Kernel(_over_spans, 2500),
    "hopper-logsumexp": Kernel(_with_logsumexp, 2500),
    HOPPER_WIDE.check_name: Kernel(_with_logsumexp, 2500),
    INDEXED_CHECK_NAME: Kernel(_over_selection, 2500),
    "hopper-norm": Kernel(_norm, 4096),
    "hopper-rotated-norm": Kernel(_rotated_norm, 4096),
    **{name: Kernel(functools.partial(_mlp, activation), 768) for activation, name in CHECK_NAMES.items()},
    **{name: Kernel(functools.partial(_adapted_mlp, gate), 768) for gate, name in ADAPTED_CHECK_NAMES.items()},
    fp8.CAST_CHECK_NAME: Kernel(_fp8_cast, 256, 2**-20),
    # A value that bfloat16 moves across a boundary of FP8 changes by up to a quarter.
    **{name: Kernel(functools.partial(_fp8_mlp, gate), 2048, 2**-3) for gate, name in fp8_mlp.CHECK_NAMES.items()},
    "hopper-grouped": Kernel(_grouped, 3072),
    fp8_grouped.CHECK_NAME: Kernel(_fp8_grouped, 3072),
    grouped.BATCHED_CHECK_NAME: Kernel(_batched, 1408),
    "hopper-rows": Kernel(_rows, 1000),
    paged.CHECK_NAME: Kernel(_over_pages, 2500),
    jla.DELTA_RULE: Kernel(_delta_rule, 2100, 2**-5),
    jla.STATE_SPACE: Kernel(_state_space, 2100, 2**-5),
} | dict(
    [
        *(_on_cudnn(x.check_name, _over_segments, x, None) for x in (*_CUDNN, *_TRANSFORMER_ENGINE)),
        *(_on_cudnn(x.variant_check_name(WINDOW_CHECK_NAME), _over_segments, x, _WINDOW) for x in _CUDNN),
        *(_on_cudnn(x.variant_check_name(SINKS_CHECK_NAME), _with_sinks, x) for x in _CUDNN),
        _on_cudnn(IMAGES_CHECK_NAME, _within_images),
        *map(_in_fp8, (fp8.Recipe(True, fp8.product), transformer_engine.recipe(True))),
    ]
)
