"""MoE models in the engine: every layout gives the same gradient and counts, and the selection bias is kept up."""

import dataclasses
import json

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file, save_file

import jengine
from support import (
    DEEPSEEK,
    TINY,
    assert_matches,
    chat,
    equations,
    logprobs_by_datum,
    make_engine,
    one_at_a_time,
    random_datums,
    rms_error,
    write_config,
    write_rows,
    write_tokenizer,
)

CONFIG = TINY | DEEPSEEK | {"model_type": "deepseek_v3", "num_hidden_layers": 3}
LOSSES = {"router_aux_loss_coef": 0.2, "router_z_loss_coef": 0.05}
BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"
LENGTHS = [5, 1, 64, 33, 2, 13, 40, 21, 3, 50, 7]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A dense layer and two with experts. A large bias makes the first router nearly always choose experts 0 to 2."""
    folder, rng = write_config(tmp_path_factory.mktemp("moe"), CONFIG), np.random.default_rng(0)
    model, tensors = jengine.load_model(folder, pretrained=False), {}
    for name, spec in model.architecture.tensors.items():
        tensors |= model.as_stored(name, rng.normal(spec.mean, spec.std, spec.shape).astype(np.float32))
    tensors[BIAS] += 7 + 0.5 * (np.arange(8) < 3)
    save_file(tensors, folder / "model.safetensors")
    return write_tokenizer(folder)


@pytest.fixture(scope="module")
def plain(folder):
    optimizer = optax.inject_hyperparams(optax.adamw)(1e-3, eps=1e-3, weight_decay=0.5)
    engine = make_engine(jengine.load_model(folder, **LOSSES), optimizer, donate=False, microbatch_tokens=64)
    return engine, engine.init()


@pytest.fixture(scope="module")
def reference(plain):
    return each_alone(*plain)


def each_alone(engine, state):
    """Datums, and the gradients, the loss, the outputs and the info of each run alone."""
    datums = random_datums(0, LENGTHS)
    infos = [jax.device_get(engine.forward_backward(state, [datum])[1].info) for datum in datums]
    return datums, *one_at_a_time(engine, state, datums), infos


@pytest.mark.parametrize(
    ("mesh", "settings"),
    [
        ({"expert": 4, "data": 2}, {"recompute": "full"}),
        pytest.param({"expert": 2, "pipeline": 2, "context": 2}, {}, marks=pytest.mark.quick),
    ],
    ids=str,
)
@pytest.mark.meshes
def test_gradients_router_losses_and_counts_match_one_datum_at_a_time(plain, reference, mesh, settings):
    datums, gradients, loss, outputs, infos = reference
    engine = make_engine(plain[0].model, mesh=mesh, microbatch_tokens=128, **settings)
    state, weights = engine.init(), [datum.loss_fn_inputs["weights"].sum() for datum in datums]
    for cuts in ([], [1, 2, 7]):
        found = []
        for indices in np.split(np.arange(len(datums)), cuts):
            state, result = engine.forward_backward(state, [datums[n] for n in indices])
            found += result.outputs
            counts = sum(infos[n]["expert_counts"] for n in indices)
            np.testing.assert_array_equal(result.info["expert_counts"], counts, strict=True)
            assert counts.sum(axis=1).tolist() == [3 * sum(LENGTHS[n] for n in indices)] * 2
            for name in ("balance_loss", "z_loss"):
                expected = np.average([infos[n][name] for n in indices], weights=[weights[n] for n in indices])
                assert result.info[name] == pytest.approx(expected, rel=1e-5) and expected > 0.1
            assert cuts or result.loss == pytest.approx(loss, rel=1e-5)
        assert_matches(engine.gradients(state), gradients)
        assert_matches(logprobs_by_datum(found), logprobs_by_datum(outputs))
        state = engine.discard_gradients(state)


@pytest.mark.meshes
def test_router_losses_keep_their_strength_under_any_denominator_and_split(one_layer, tmp_path):
    engine = make_engine(jengine.load_model(one_layer, **LOSSES), optax.sgd(0.1), donate=False, microbatch_tokens=64)
    start = engine.init()
    datums, gradients, *_, infos = each_alone(engine, start)
    silent = make_engine(jengine.load_model(one_layer), microbatch_tokens=64)
    state, result = silent.forward_backward(silent.init(), datums)
    language, weights = silent.gradients(state), [datum.loss_fn_inputs["weights"].sum() for datum in datums]
    routers = {name: x - language[name] for name, x in gradients.items()}
    assert rms_error(language, gradients) > 0.01

    def scanned(state, batch):
        return engine.forward_backward(state, batch, denominator=1)[0], None

    stacked = jax.tree.map(lambda x: x[None], engine.collate(datums))
    assert (
        jax.eval_shape(lambda: jax.lax.scan(scanned, start, stacked))[0].auxiliary.keys()
        == start.accumulator.gradients.keys()
    )

    # As in a large model, whose state has no room for the routers' gradient until a call needs it.
    large = dataclasses.replace(start, auxiliary=dict.fromkeys(start.auxiliary, np.zeros(0, np.float32)))
    state, _ = engine.forward_backward(large, datums[:3], denominator=sum(weights) / 3)
    jengine.save_checkpoint(tmp_path, engine, state)
    state = engine.forward_backward(
        jengine.load_checkpoint(tmp_path, engine), datums[3:], denominator=sum(weights) / 3
    )[0]
    assert_matches(engine.gradients(state), {name: 3 * language[name] + x for name, x in routers.items()})

    def tenth(datums, logprobs):
        """Each of the two calls weighs 5, however many tokens it has."""
        flat = np.concatenate([datum.loss_fn_inputs["weights"] for datum in datums]) / sum(weights)
        return -jnp.concatenate(logprobs) @ flat, 5

    state = engine.discard_gradients(state)
    for part in (datums[:2], datums[2:]):
        state, _ = engine.forward_backward_custom(state, part, tenth)
    expected = {name: language[name] / 10 + x for name, x in routers.items()}
    assert_matches(engine.gradients(state), expected)
    after, step = engine.optim_step(state)
    assert step.grad_norm == pytest.approx(float(optax.tree.norm(expected)), rel=1e-5)
    assert step.loss == pytest.approx(float(result.loss) / 10, rel=1e-5)
    assert step.info["z_loss"] == pytest.approx(np.average([x["z_loss"] for x in infos], weights=weights), rel=1e-5)
    assert jax.tree.structure(after) == jax.tree.structure(start)


def with_routes(datum, routes):
    return dataclasses.replace(datum, model_inputs=datum.model_inputs | {"routed_experts": routes})


@pytest.mark.meshes
def test_recorded_routes_are_replayed_under_packing_pipeline_context_and_recomputation(plain, reference):
    (engine, state), (datums, *_, infos), rng = plain, reference, np.random.default_rng(0)
    routes = [rng.random((n, 2, 8)).argsort(axis=2)[:, :, :3] for n in LENGTHS]
    # The third Datum's last layer is live, and the fourth names its dense layer too. The last carries no routes.
    routes[2][:, 1] = -1
    replayed = [*map(with_routes, datums[:-1], routes), datums[-1]]
    replayed[3] = with_routes(datums[3], np.pad(routes[3], ((0, 0), (1, 0), (0, 0))))
    gradients, _, outputs = one_at_a_time(engine, state, replayed)
    assert np.abs(gradients["model.layers.1.mlp.gate.weight"]).max() > 1e-3
    live = engine.forward_backward(state, [with_routes(datums[2], np.full((64, 2, 3), -1))])[1]
    np.testing.assert_allclose(live.outputs[0]["logprobs"], reference[3][2]["logprobs"], rtol=1e-6)

    spread = make_engine(
        engine.model, mesh={"expert": 2, "pipeline": 2, "context": 2}, recompute="full", microbatch_tokens=128
    )
    state, result = spread.forward_backward(spread.init(), replayed)
    assert_matches(spread.gradients(state), gradients)
    assert_matches(logprobs_by_datum(result.outputs), logprobs_by_datum(outputs))
    recorded = np.concatenate(routes[:-1])
    counts = np.stack([np.bincount(x[x >= 0], minlength=8) for x in recorded.swapaxes(0, 1)])
    rest = result.info["expert_counts"] - counts - infos[-1]["expert_counts"]
    assert not rest[0].any() and rest[1].min() >= 0 and rest[1].sum() == 3 * 64


@pytest.mark.parametrize(
    ("routes", "message"),
    [
        ([[[0, 1, 2]] * 2], "expected length 2"),
        ([[[0, 1]] * 2] * 2, r"expected integers of shape \[tokens, 2 or 3 layers, 3\]"),
        ([[[0, 1, 8]] * 2] * 2, "position 0: expected an expert from 0 to 7, or -1, got 8"),
        ([[[0, 1, 2]] * 2, [[0, 1, 1]] * 2], "position 1: expected different experts"),
        ([[[0, 1, -1]] * 2] * 2, "or -1 for all of a layer's"),
    ],
)
def test_routes_that_cannot_be_replayed_are_refused(plain, routes, message):
    with pytest.raises(jengine.DatumError, match=f"Datum 0: routed_experts.*{message}"):
        plain[0].collate([with_routes(jengine.Datum.from_tokens([1, 2, 3]), routes)])


def test_the_bias_moves_once_a_step_by_the_windows_counts_and_is_saved_in_float32(plain, reference, tmp_path):
    (engine, start), (datums, gradients, *_, infos) = plain, reference
    state, _ = engine.forward_backward(start, datums[:4])
    assert engine.forward(state, datums[:1]).info["expert_counts"].sum() == 2 * 3 * 5
    state, _ = engine.forward_backward(state, datums[4:])
    state, step = engine.optim_step(state)
    counts = sum(info["expert_counts"] for info in infos)
    np.testing.assert_array_equal(step.info["expert_counts"], counts, strict=True)
    assert step.info["maxvio"] == pytest.approx(np.mean(counts.max(axis=1) / counts.mean(axis=1) - 1))
    moved = engine.weights(start)[BIAS] + np.float32(0.001) * np.sign(counts[0].mean() - counts[0]).astype(np.float32)
    np.testing.assert_array_equal(engine.weights(state)[BIAS], moved, strict=True)
    assert BIAS not in gradients and "e_score" not in str(jax.tree.structure(state.opt_state))

    jengine.export_model(tmp_path / "model", engine, state, dtype="bfloat16")
    np.testing.assert_array_equal(load_file(tmp_path / "model/model.safetensors")[BIAS], moved, strict=True)
    jengine.save_checkpoint(tmp_path / "saved", engine, state)
    other = make_engine(jengine.load_model(engine.model.folder, dtype="bfloat16"), mesh={"expert": 4, "pipeline": 2})
    chex.assert_trees_all_equal(
        other.weights(jengine.load_checkpoint(tmp_path / "saved", other)), engine.weights(state)
    )

    after, step = engine.optim_step(engine.forward_backward(state, [jengine.Datum.from_tokens([1, 2], [0])])[0])
    assert step.skipped and step.info["expert_counts"].sum() == 2 * 3
    chex.assert_trees_all_equal(engine.weights(after), engine.weights(state))


@pytest.fixture(scope="module")
def one_layer(tmp_path_factory):
    """Random weights, but experts 0 to 2 score highest on nearly every token."""
    config = CONFIG | {"num_hidden_layers": 1, "first_k_dense_replace": 0, "n_group": 1}
    folder, rng = write_config(tmp_path_factory.mktemp("skewed"), config), np.random.default_rng(0)
    tensors = jengine.load_model(folder, pretrained=False).architecture.tensors
    tensors = {name: rng.normal(x.mean, x.std / 4, x.shape).astype(np.float32) for name, x in tensors.items()}
    tensors["model.embed_tokens.weight"][:, 0] = 0.3
    tensors["model.layers.0.mlp.gate.weight"][:3, 0] = 0.3
    save_file(tensors, folder / "model.safetensors")
    return write_tokenizer(folder)


@pytest.mark.parametrize(
    ("overrides", "moving"),
    [({"router_bias_update_speed": 0.01}, 2), ({"router_bias_update_speed": 0}, 1), ({"freeze": "mlp.gate"}, 0)],
    ids=str,
)
def test_maxvio_of_a_skewed_router_falls_only_with_the_bias_update(one_layer, overrides, moving):
    engine = make_engine(jengine.load_model(one_layer, **overrides), optax.adamw(1e-5, weight_decay=0.1))
    state, history = engine.init(), []
    before = engine.weights(state)
    for seed in range(30):
        state, step = engine.optim_step(engine.forward_backward(state, random_datums(seed, [200] * 4))[0])
        history.append(float(step.info["maxvio"]))
    print(f"maxvio went from {history[0]:.2f} to {history[-1]:.2f}")
    assert history[0] > 1.2
    assert history[-1] < 0.3 if moving == 2 else history[-1] > 1.2
    changed = {name for name, x in engine.weights(state).items() if "gate." in name and (x != before[name]).any()}
    assert len(changed) == moving  # Of the router's weight and its bias.


def test_the_loop_reports_the_router_and_exports_the_layout_that_came_in(one_layer, tmp_path):
    rows, infos = write_rows(tmp_path / "rows.jsonl", [chat("a", "b"), chat("c", "d")]), []
    settings = {"model.name": one_layer, "model.overrides": LOSSES, "mesh.expert": 4, "train.steps": 2}
    jengine.train(settings | {"data.train": rows, "output_dir": tmp_path}, [infos.append])
    line = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])
    assert line["total_loss"] == pytest.approx(line["loss"] + line["balance_loss"] + line["z_loss"])
    assert line["maxvio"] == infos[-1].maxvio > 0 and np.sum(infos[-1].expert_counts) == 3 * 2 * 22
    before, after = (load_file(folder / "model.safetensors") for folder in (one_layer, tmp_path / "model"))
    chex.assert_trees_all_equal_shapes(before, after)


def test_in_bfloat16_the_router_and_the_gradients_sums_are_float32(folder):
    engine = make_engine(jengine.load_model(folder, dtype="bfloat16", **LOSSES), mesh={"expert": 2, "data": 2})
    state, batch = engine._programs.abstract_state, engine.collate(random_datums(0, [9]))
    found = list(equations(jax.make_jaxpr(engine.forward_backward)(state, batch).jaxpr))
    for name in ("top_k", "reduce_scatter"):
        assert {x.invars[0].aval.dtype for x in found if x.primitive.name == name} == {jnp.dtype("float32")}
    unrounded = {key.split(".", 2)[2] for key, x in state.compute.items() if x.dtype == jnp.float32}
    assert unrounded == {"mlp.gate.weight", "mlp.gate.e_score_correction_bias"}


def test_an_expert_axis_that_does_not_divide_the_experts_is_refused_with_the_choices(folder):
    with pytest.raises(jengine.ConfigError, match=r"mesh.expert: the model's 8 experts .* 3 shards; .* \[1, 2\]"):
        make_engine(jengine.load_model(folder), mesh={"expert": 3, "data": 2})


def test_prediction_layers_are_left_out_with_a_notice_and_any_other_difference_is_refused(folder, tmp_path, caplog):
    def load(tensors, config=CONFIG):
        save_file(tensors, write_config(tmp_path, config) / "model.safetensors")
        return jengine.load_model(tmp_path)

    tensors, extra = load_file(folder / "model.safetensors"), np.zeros(2, np.float32)
    caplog.set_level("INFO", "jengine")
    model = load(tensors | {"model.layers.3.eh_proj.weight": extra})
    assert "not training a multi-token-prediction layer (model.layers.3.*, 1 tensors)" in caplog.text
    assert model.source.left_out.keys() == {"model.layers.3.eh_proj.weight"}
    with pytest.raises(jengine.ConfigError, match="unused.*layers.4.enorm"):
        load(tensors | {"model.layers.4.enorm.weight": extra})
    name = "model.layers.2.mlp.experts.5.up_proj.weight"
    with pytest.raises(jengine.ConfigError, match=f"lacks tensor.s. '{name}'$"):
        load({key: x for key, x in tensors.items() if key != name})
    with pytest.raises(jengine.ConfigError, match=rf"{name}': expected floats of shape \(12, 32\)"):
        load(tensors | {name: extra})
    with pytest.raises(jengine.ConfigError, match="'awq' is not supported"):
        load(tensors, CONFIG | {"quantization_config": {"quant_method": "awq"}})


def test_any_slice_of_the_fused_experts_is_read_from_the_separate_ones(folder):
    tensors, source = load_file(folder / "model.safetensors"), jengine.load_model(folder).source
    prefix, rng = "model.layers.2.mlp.experts", np.random.default_rng(0)
    fused = np.stack([np.vstack([tensors[f"{prefix}.{n}.{x}_proj.weight"] for x in ("gate", "up")]) for n in range(8)])
    for _ in range(20):
        index = tuple(slice(*sorted(rng.choice(size + 1, 2, replace=False))) for size in fused.shape)
        np.testing.assert_array_equal(source.read(f"{prefix}.gate_up_proj", index), fused[index], strict=True)
