"""Batched grouped products against a product for each group in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh

from jengine.kernels import batched, gate, grouped
from jengine.kernels.gate import Use
from jengine.kernels.grouped import Groups, Tiling
from support import assert_matches


# All 11 tiles at once, three or four at a time with an overlap, and one at a time.
@pytest.mark.parametrize("batch_bytes", [2**28, 4000, 1])
def test_batched_products_match_each_groups_own(monkeypatch, batch_bytes):
    monkeypatch.setattr(batched, "_BATCH_BYTES", batch_bytes)
    rng, ends = np.random.default_rng(0), np.array([0, 4, 4, 28, 40, 40])
    x, y, weights = (rng.standard_normal(size, np.float32) for size in ((44, 8), (44, 24), (6, 24, 8)))
    x[40:] = y[40:] = np.nan

    @jax.jit
    def products(x, y, weights, ends):
        groups = Groups.ending_at(ends, Tiling(4, on_hopper=False, batched=True))
        return {
            "plain": grouped.matmul(y, weights, groups, transposed=False)[:40],
            "transposed": grouped.matmul(x, weights, groups, transposed=True)[:40],
            "outer": grouped.outer(y, x, groups),
        }

    parts = list(zip(np.split(x, ends), np.split(y, ends), weights, strict=False))
    expected = {
        "plain": np.concatenate([y @ weight for _, y, weight in parts]),
        "transposed": np.concatenate([x @ weight.T for x, _, weight in parts]),
        "outer": np.stack([y.T @ x for x, y, _ in parts]),
    }
    found = jax.device_get(products(x, y, weights, ends))
    assert_matches(found, expected)
    assert not found["outer"][[0, 2, 5]].any()


@pytest.mark.parametrize(("kind", "rank"), [("NVIDIA A100", 256), ("NVIDIA A100", 16), ("NVIDIA H100", 16)])
@pytest.mark.parametrize("passed", [True, False])
def test_a_gpu_loops_over_tiles_only_if_the_batched_products_failed_their_check(monkeypatch, kind, rank, passed):
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 2))

    def both(x, weights, ends):
        groups = Groups.ending_at(ends, Tiling.choose(256, (512, 256), x.dtype))
        return grouped.outer(grouped.matmul(x, weights, groups, transposed=True), x, groups)

    mesh = AbstractMesh((1,), ("data",), abstract_device=AbstractDevice(kind, None, "gpu"))
    x, weights = (jax.ShapeDtypeStruct(size, jnp.bfloat16) for size in ((1024, 512), (2, rank, 512)))
    with jax.sharding.use_abstract_mesh(mesh), gate.judged_by(recorder := gate.Recorder(passed)):
        program = str(jax.make_jaxpr(both)(x, weights, np.array([256, 512])))
    assert program.count("while[") == (0 if passed else 2)
    assert recorder.asked - {Use("hopper-grouped", (512, 256))} == {Use("batched-grouped", (rank, 512))}
