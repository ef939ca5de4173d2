"""`jengine.apply` against transformers, and what it refuses."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import jengine
from jengine.testing import by_apply
from support import DEEPSEEK, EXPERTS, assert_matches, random_datums
from transformers_reference import save_random_model, score
from vision_support import TINY_IDEFICS3, TINY_QWEN3_VL, idefics_datum, qwen_datum

FAMILIES = {
    "mistral": {"sliding_window": 20},
    "qwen3_moe": EXPERTS | {"num_experts": 4, "mlp_only_layers": [0], "router_aux_loss_coef": 0.0},
    "deepseek_v3": DEEPSEEK | {"n_shared_experts": 1, "fused": True},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_gradients_match_transformers(tmp_path, family):
    folder = save_random_model(tmp_path, family, **FAMILIES[family])
    model = jengine.load_model(folder)
    (datum,) = random_datums(0, [70])
    targets, token_weights = datum.loss_fn_inputs["target_tokens"], datum.loss_fn_inputs["weights"]

    def loss(weights, ids):
        logprobs = jax.nn.log_softmax(jengine.apply(model, weights, ids))[np.arange(70), targets]
        return -jnp.average(logprobs, weights=token_weights), logprobs

    weights = load_file(folder / "model.safetensors")
    gradients, logprobs = jax.jit(jax.grad(loss, has_aux=True))(weights, datum.model_inputs["input_ids"])
    expected_logprobs, expected = score(folder, [datum], fused="fused" in FAMILIES[family])
    assert_matches({0: np.asarray(logprobs)}, expected_logprobs, 1e-4)
    assert_matches({name: np.asarray(gradients[name]) for name in expected}, expected, 1e-4)


@pytest.mark.parametrize(
    ("config", "datum"),
    [(TINY_QWEN3_VL, qwen_datum(0, 3, (2, 10), (8, 4))), (TINY_IDEFICS3, idefics_datum(0, 3, 2))],
    ids=["qwen3_vl", "idefics3"],
)
def test_a_sample_with_images_matches_transformers(tmp_path, config, datum):
    model = jengine.load_model(save_random_model(tmp_path, **config))
    gradients, logprobs = by_apply(model, load_file(tmp_path / "model.safetensors"), [datum])
    expected_logprobs, expected = score(tmp_path, [datum])
    assert_matches({0: logprobs["Datum 0"]}, expected_logprobs, 1e-4)
    assert_matches(gradients, expected, 1e-4)


def test_it_runs_eagerly_on_a_list_of_ids_and_gives_what_forward_scores(engine, state):
    logits = jengine.apply(engine.model, engine.weights(state), [3, 1, 4, 1])
    assert (logits.shape, logits.dtype) == ((4, 263), jnp.float32)
    (output,) = engine.forward(state, [jengine.Datum.from_tokens([3, 1, 4, 1, 5])]).outputs
    assert_matches({0: np.asarray(jax.nn.log_softmax(logits))[range(4), [1, 4, 1, 5]]}, {0: output["logprobs"]})


def test_bfloat16_rounds_the_weights_and_not_their_gradient(tiny_folder, model):
    narrow = jengine.load_model(tiny_folder, pretrained=False, dtype="bfloat16")
    rounded = {name: x.astype(jnp.bfloat16).astype(np.float32) for name, x in model.preset.items()}
    run = jax.jit(jax.value_and_grad(lambda weights: jengine.apply(narrow, weights, np.arange(9)).sum()))
    (total, gradients), (of_rounded, _) = run(model.preset), run(rounded)
    assert total == of_rounded
    gradient = gradients["model.layers.0.mlp.up_proj.weight"]
    assert (gradient != gradient.astype(jnp.bfloat16).astype(jnp.float32)).any()


def test_an_fp8_model_runs_unrounded(tiny_folder, model):
    in_fp8 = jengine.load_model(tiny_folder, pretrained=False, fp8="delayed")
    found, expected = (jax.jit(jengine.apply, static_argnums=0)(x, model.preset, np.arange(9)) for x in (in_fp8, model))
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    ("change", "ids", "inputs", "message"),
    [
        ({"model.norm.weight": None}, [1], {}, "'model.norm.weight' is missing"),
        ({"model.norm.weight": np.ones(3)}, [1], {}, r"expected shape \(32,\), got \(3,\)"),
        ({}, [[1, 2]], {}, "expected a flat sequence"),
        ({}, [263], {}, "an id from 0 to 262"),
        ({}, [1], {"pixel_values": np.ones(3)}, "takes only 'input_ids', got 'pixel_values'"),
    ],
)
def test_bad_input_is_refused(model, change, ids, inputs, message):
    weights = {name: x for name, x in (model.preset | change).items() if x is not None}
    with pytest.raises(jengine.JengineError, match=message):
        jengine.apply(model, weights, ids, **inputs)


def test_inputs_that_the_host_must_read_cannot_be_traced(model):
    with pytest.raises(jengine.DatumError, match="close over them"):
        jax.jit(lambda x: jengine.apply(model, model.preset, [1], pixel_values=x))(np.ones(3))
