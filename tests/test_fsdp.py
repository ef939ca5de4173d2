"""What the step gathers, reduces and keeps, read from its jaxpr."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jengine
from jengine.parallel.layout import WeightLayout
from support import TINY, equations, make_engine, make_mesh, random_datums, write_config

pytestmark = pytest.mark.quick
MATRICES_A_LAYER = 7


def step_equations(folder, tokens=200, mesh=None, **settings):
    model = jengine.load_model(folder, pretrained=False, dtype="bfloat16")
    engine = make_engine(model, mesh=mesh or {"data": 4, "replica": 2}, microbatch_tokens=tokens, **settings)
    batch = engine.collate(random_datums(0, [tokens] * 2))
    return list(equations(jax.make_jaxpr(engine.forward_backward)(engine._programs.abstract_state, batch).jaxpr))


def named(found, *names):
    return [equation for equation in found if equation.primitive.name in names]


@pytest.mark.parametrize("recompute", ["none", "selective", "full"])
def test_weights_are_gathered_in_bfloat16_twice_and_gradients_scattered_in_float32(tiny_folder, recompute):
    found = step_equations(tiny_folder, recompute=recompute)
    gathers, scatters = named(found, "all_gather"), named(found, "reduce_scatter")
    assert {equation.outvars[0].aval.dtype for equation in gathers} == {jnp.dtype("bfloat16")}
    assert {equation.invars[0].aval.dtype for equation in scatters} == {jnp.dtype("float32")}
    # The embedding and the head each gather and scatter the tied tensor once.
    assert len(gathers) == 2 * 2 * MATRICES_A_LAYER + 2
    assert len(scatters) == 2 * MATRICES_A_LAYER + 2
    sums = named(found, "psum", "psum_invariant")
    assert {x.aval.dtype for equation in sums for x in equation.invars} == {jnp.dtype("float32")}

    # A backward pass is a rematerialised call, and its inputs are everything that was saved for it.
    backward = [equation for equation in found if equation.params.get("differentiated")]
    saved = {x.aval.shape for equation in backward for x in equation.invars}
    whole = {equation.outvars[0].aval.shape for equation in gathers}
    assert len(backward) >= 2 and (8, 32) in saved
    assert not saved & (whole | {shape[::-1] for shape in whole})


def test_the_gradients_of_gathered_keys_are_summed_in_float32(tiny_folder):
    found = step_equations(tiny_folder, mesh={"context": 2}, context_strategy="all_gather")
    of_keys = [x.invars[0].aval for x in named(found, "reduce_scatter") if x.invars[0].aval.shape == (200, 2, 8)]
    assert [x.dtype for x in of_keys] == ["float32"] * 4


def test_each_recomputation_policy_keeps_less_than_the_one_before(tiny_folder):
    kept, products = [], []
    for recompute in ("none", "selective", "full"):
        found = step_equations(tiny_folder, recompute=recompute)
        kept.append(
            sum(x.aval.size for equation in found if equation.params.get("differentiated") for x in equation.invars)
        )
        products.append(len(named(found, "dot_general")))
    assert kept[0] > kept[1] > kept[2]
    assert products[0] == products[1] < products[2]


def test_no_array_is_tokens_by_tokens_or_tokens_by_vocabulary(tmp_path):
    tokens, vocab = 4096, 8000
    found = step_equations(write_config(tmp_path, TINY | {"vocab_size": vocab}), tokens, {"data": 1})
    assert max(x.aval.size for equation in found for x in equation.outvars) <= 128 * vocab < tokens * tokens / 10


def test_the_head_takes_three_matrix_products(tiny_folder):
    products = named(step_equations(tiny_folder), "dot_general")
    assert sum(any(263 in x.aval.shape for x in (*e.invars, *e.outvars)) for e in products) == 3


def test_a_device_holds_its_share_of_every_matrix_even_where_the_first_axis_does_not_divide(model):
    state = make_engine(model, optax.adam(1e-3), {"data": 8}).init()
    for x in jax.tree.leaves((state.params, state.opt_state, state.compute, state.accumulator.gradients)):
        if sum(size > 1 for size in x.shape) > 1:
            assert x.addressable_shards[0].data.size * 8 == x.size


def test_a_data_axis_that_divides_nothing_is_reported(model, caplog):
    make_engine(model, mesh={"data": 7})
    assert "data=7 divides no axis of 100% of the weights" in caplog.text


def test_five_layers_over_two_stages_fill_three_slots_and_come_back_whole(tiny_folder):
    architecture = jengine.load_model(tiny_folder, pretrained=False, num_hidden_layers=5).architecture
    layout = WeightLayout(architecture, make_mesh(data=4, pipeline=2), jnp.dtype("float32"))
    rng = np.random.default_rng(0)
    masters = {
        name: jax.device_put(rng.random(spec.shape, np.float32), layout.logical_sharding(spec.shape))
        for name, spec in architecture.tensors.items()
    }
    shardings = {key: jax.NamedSharding(layout.mesh, spec) for key, spec in layout.partitions().items()}
    options = {"xla_cpu_enable_concurrency_optimized_scheduler": False}
    view = jax.jit(layout.compute_copy, out_shardings=shardings, compiler_options=options)(masters)
    name = "self_attn.q_proj.weight"
    assert masters[f"model.layers.0.{name}"].addressable_shards[0].data.shape == (4, 32)
    assert view[f"slots.0.{name}"].addressable_shards[0].data.shape == (1, 8, 32)
    np.testing.assert_array_equal(view[f"slots.1.{name}"], [masters[f"model.layers.{n}.{name}"] for n in (1, 4)])
    assert not np.asarray(view[f"slots.2.{name}"])[1].any()
    back = jax.jit(layout.sums_to_logical, compiler_options=options)(view)
    assert back.keys() == masters.keys() and all(np.array_equal(back[name], masters[name]) for name in masters)


@pytest.mark.parametrize(
    ("shape", "held"), [((96, 32), (12, 32)), ((100, 32), (25, 16)), ((7, 32), (7, 4)), ((7, 6), (7, 3)), ((8,), (8,))]
)
def test_a_master_is_split_along_the_axis_of_its_compute_copy_and_then_over_the_stages(model, shape, held):
    layout = WeightLayout(model.architecture, make_mesh(data=4, pipeline=2), jnp.dtype("float32"))
    assert layout.logical_sharding(shape).shard_shape(shape) == held


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"data": 3}, r"data=3 does not fit 8 device.*\[1, 2, 4, 8\]"),
        ({"data": 2}, "must multiply to 8"),
        ({"replica": 16}, "replica=16"),
        ({"replica": -1}, "only one axis"),
        ({"data": 0}, "mesh.data"),
        ({"data": 2.0, "replica": 4}, "mesh.data"),
    ],
)
def test_a_mesh_that_does_not_fit_the_devices_is_refused(sizes, message):
    with pytest.raises(jengine.ConfigError, match=message):
        jengine.make_mesh(**sizes)


def test_minus_one_takes_the_devices_that_are_left():
    assert dict(jengine.make_mesh(replica=2).shape) == {
        "replica": 2,
        "pipeline": 1,
        "data": 4,
        "expert": 1,
        "context": 1,
    }


def test_an_expert_axis_is_refused_for_a_dense_model(model):
    with pytest.raises(jengine.ConfigError, match=r"mesh.expert: a dense model .* choose from \[1\]"):
        make_engine(model, mesh={"expert": 2})
