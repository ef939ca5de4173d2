"""Attention over pages: the twin against NumPy, and the Triton kernel, under Pallas's interpreter, against the twin."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas
from jax.sharding import AbstractDevice

from jengine.cards import H100
from jengine.kernels import compare, gate, noise, paged
from jengine.kernels.cases import KERNELS
from jengine.kernels.paged import PAGE

HEADS, KEY_HEADS, WIDTH, VALUE_WIDTH, COLUMNS = 6, 2, 8, 4, 6


def written_out(q, k, v, seen):
    """One row in float64, with `seen` as [queries, places]."""
    k, v = (np.repeat(x.astype(np.float64), HEADS // KEY_HEADS, axis=1) for x in (k, v))
    weights = np.exp(0.3 * np.einsum("nhd,phd->nhp", q, k)) * seen[:, None]
    total = np.where(seen.any(axis=1)[:, None], weights.sum(axis=2), 1)
    return np.einsum("nhp,phd->nhd", weights, v) / total[..., None], np.log(total)


@pytest.mark.quick
@pytest.mark.parametrize(("new", "rows", "masked"), [(1, 37, False), (PAGE, 5, True)])
def test_the_twin_matches_plain_attention_whatever_unseen_places_hold(new, rows, masked):
    rng, places = np.random.default_rng(0), np.arange(COLUMNS * PAGE)
    lengths = np.array([0, len(places), 1, *rng.integers(len(places), size=rows - 3)])[:, None]
    own = lengths - 1 if new == 1 else (lengths - 1) // PAGE * PAGE + np.arange(PAGE)
    first = np.maximum(own - np.where(np.arange(rows)[:, None] % 2, len(places), 45), 0)
    last = np.where(own < lengths, own, -1)
    seen = (first[..., None] <= places) & (places <= last[..., None])
    visible = rng.random(seen.shape) < 0.5 if masked else None
    q = rng.standard_normal((rows, new, HEADS, WIDTH), np.float32)
    k, v = (rng.standard_normal((rows, len(places), KEY_HEADS, x), np.float32) for x in (WIDTH, VALUE_WIDTH))
    table = rng.permutation(rows * COLUMNS).reshape(rows, COLUMNS)

    @jax.jit
    def attend(k, v):
        pools = []
        for x in (k, v):
            pages = jnp.where(seen.any(axis=1)[..., None, None], x, jnp.nan).reshape(-1, PAGE, *x.shape[2:])
            pool = paged.empty_pages(table.size, *x.shape[2:], x.dtype)
            pools.append(paged.write_pages(pool, pages, table.ravel(), np.zeros(table.size, int)))
        return paged.paged_attention(q, *pools, table, first, last, 0.3, visible)

    expected = zip(*map(written_out, q, k, v, seen & visible if masked else seen), strict=True)
    for found, reference in zip(attend(k, v), expected, strict=True):
        np.testing.assert_allclose(found, reference, rtol=0, atol=2e-6)


@pytest.mark.quick
def test_tokens_are_written_in_place_and_a_page_past_the_end_takes_none():
    x = np.random.default_rng(0).standard_normal((3, 3, 1, KEY_HEADS, WIDTH), np.float32)
    table, offsets = jnp.array([[70], [99], [0]]), jnp.array([0, 5, PAGE - 3])

    def step(carry, x):
        pool, offsets = carry
        pool = paged.write_pages(pool, x, table[:, 0], offsets)
        return (pool, offsets + 1), paged.paged_attention(x, pool, pool, table, *[offsets[:, None]] * 2, 1.0)[0]

    pool = paged.empty_pages(99, KEY_HEADS, WIDTH, jnp.float32)
    program = jax.jit(lambda pool: jax.lax.scan(step, (pool, offsets), x), donate_argnums=0).lower(pool).compile()
    assert not re.search(r"\[99,\S* (copy|transpose)\(", program.as_text())
    assert program.memory_analysis().temp_size_in_bytes < pool.nbytes / 2
    (pool, _), _ = program(pool)
    expected = np.zeros((99, PAGE, KEY_HEADS, WIDTH), np.float32)
    expected[70, :3], expected[0, -3:] = x[:, 0, 0], x[:, 2, 0]
    np.testing.assert_array_equal(paged.read_pages(pool, np.arange(99)[:, None]), expected)


@pytest.fixture
def on_a_card(monkeypatch):
    monkeypatch.setattr(paged, "_device", lambda: AbstractDevice(H100.device_kind, None, "gpu"))
    monkeypatch.setattr(pallas, "pallas_call", functools.partial(pallas.pallas_call, interpret=True))


# The first splits its long row, and has two tiles of queries. The second pads its widths.
@pytest.mark.quick
@pytest.mark.parametrize(("widths", "tokens"), [((6, 2, 16, 16), 300), ((1, 1, 24, 8), 70)])
def test_the_kernel_passes_its_check(on_a_card, widths, tokens):
    trial = compare.Trial(gate.Use(paged.CHECK_NAME, widths), tokens)
    found = jax.jit(lambda x: compare.differences(compare.on_kernel(trial, x), compare.on_twin(trial, x)))(
        noise.pools()
    )
    assert compare.judge(jax.device_get(found), KERNELS[paged.CHECK_NAME].tolerance).problem is None


@pytest.mark.parametrize(
    ("width", "dtype", "masked", "asks"),
    [
        (512, "bfloat16", False, True),
        (576, "bfloat16", False, False),
        (64, "float32", False, False),
        (64, "bfloat16", True, False),
    ],
)
def test_what_the_kernel_does_not_take_is_left_to_the_twin(on_a_card, width, dtype, masked, asks):
    def attend():
        pool, places = paged.empty_pages(1, 1, width, dtype), jnp.zeros((1, 1), int)
        visible = jnp.ones((1, 1, PAGE), bool) if masked else None
        return paged.paged_attention(pool[:, :, :1], pool, pool, places, places, places, 1.0, visible)

    with gate.judged_by(recorder := gate.Recorder(answer=False)):
        assert "pallas_call" not in str(jax.make_jaxpr(attend)())
    assert recorder.asked == ({gate.Use(paged.CHECK_NAME, (1, 1, width, width))} if asks else set())
