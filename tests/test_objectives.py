"""The losses of `jengine train`: each one's value and raw gradient, against TRL's formula written here in PyTorch.

The logits come from `jengine.apply`, on ids that are written out here.
"""

import dataclasses
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file
from torch.nn.functional import kl_div, logsigmoid, sigmoid

import jengine
from jengine.recipes.config.load import load_config
from jengine.recipes.objectives import datums_of
from jengine.recipes.objectives.method import choose_method
from jengine.recipes.setup import load_inputs
from resharding import write_model
from support import (
    EXPERTS,
    TINY,
    VOCAB,
    assert_matches,
    compilations,
    make_engine,
    make_mesh,
    write_rows,
    write_tokenizer,
)

ONE_LAYER = TINY | {"num_hidden_layers": 1}
PAIRS = [("n", "yes yes ", "no"), ("nnnnnn", "no", "yes "), ("nn", "y", "maybe so")]
REPLIES = [(prompt, reply) for prompt, *sides in PAIRS for reply in sides]
LABELLED = [
    ("n", "yes", 1),
    ("nnn", "no", 0),
    ("who", "nobody", 1),
    ("a", "b", 0),
    ("nn", "maybe so", 0),
    ("b", "c", 1),
]
LENGTH = 48


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("objectives")
    write_tokenizer(write_model(folder / "base", ONE_LAYER))
    # It has spare rows, as the larger models of a family often do.
    write_tokenizer(write_model(folder / "teacher", ONE_LAYER | {"hidden_size": 16, "vocab_size": VOCAB + 5}))
    for name, columns, rows in [
        ("pairs", ("prompt", "chosen", "rejected"), PAIRS),
        ("chats", ("prompt", "completion"), REPLIES),
        ("labelled", ("prompt", "completion", "label"), LABELLED),
    ]:
        write_rows(folder / f"{name}.jsonl", [dict(zip(columns, row, strict=True)) for row in rows])
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        yield folder


class Plain:
    """A model on a padded batch. `policy` has moved away from `reference`."""

    def __init__(self, folder):
        self.model, self.tokenizer = jengine.load_model(folder), transformers.AutoTokenizer.from_pretrained(folder)
        self.reference, rng = load_file(f"{folder}/model.safetensors"), np.random.default_rng(0)
        self.policy = {name: x + 0.03 * rng.standard_normal(x.shape, np.float32) for name, x in self.reference.items()}
        logits = jax.vmap(lambda weights, ids: jengine.apply(self.model, weights, ids), (None, 0))
        self._forward = jax.jit(logits)
        self._backward = jax.jit(lambda weights, ids, d: jax.vjp(lambda w: logits(w, ids), weights)[1](d)[0])

    def batch(self, rows):
        """The ids, and which targets are the reply's and which are no padding."""
        ids, reply, real = np.zeros((3, len(rows), LENGTH), int)
        for index, (question, answer, *_) in enumerate(rows):
            prompt = f"<|start|>user\n{question}<|end|>\n<|start|>assistant\n"
            tokens = self.tokenizer.encode(f"{prompt}{answer}<|end|>\n")
            ids[index, : len(tokens)], real[index, : len(tokens)] = tokens, 1
            reply[index, len(self.tokenizer.encode(prompt)) : len(tokens) - 1] = 1
        return ids, torch.tensor(reply[:, 1:]), torch.tensor(real[:, 1:])

    def logits(self, weights, ids):
        return torch.tensor(np.array(self._forward(weights, ids)), dtype=torch.float64, requires_grad=True)

    def gradients(self, loss, logits, ids):
        return jax.device_get(self._backward(self.policy, ids, torch.autograd.grad(loss, logits)[0].float().numpy()))


def logprobs(logits, ids):
    return logits[:, :-1].log_softmax(-1).gather(-1, torch.tensor(ids)[:, 1:, None])[..., 0]


@pytest.fixture(scope="module")
def plain(files):
    return Plain("base")


@pytest.fixture(scope="module")
def trainer(plain):
    """An engine, its state with the policy's weights, and the reference."""
    engine = make_engine(dataclasses.replace(plain.model, preset=plain.policy), optax.sgd(0.1), donate=False)
    first = make_engine(plain.model)
    return engine, engine.init(), first.snapshot(first.init())


def opened(data, model="base", **loss):
    settings = {"model.name": model, "data.train": f"{data}.jsonl", "loss": loss}
    config, mesh = load_config(settings | {"data.max_length": loss.pop("max_length", LENGTH)}), make_mesh()
    model, renderer, loader = load_inputs(config, mesh)
    return choose_method(config, model, renderer.tokenizer, loader, mesh), loader.checked


def assert_trains_as(objective, engine, state, samples, loss, gradients):
    """As one process gives the Datums, and as several share them. Returns the step's and the held-out figures."""
    datums = datums_of(samples)
    lengths = [len(x.model_inputs["input_ids"]) for x in datums]
    # As in a run, the example has one token and no weight.
    example = jengine.Datum.from_tokens([0, 0], [0.0])
    example.loss_fn_inputs.update({name: x for name, x in datums[0].loss_fn_inputs.items() if not x.ndim})
    for batch in (samples, jengine.SharedDatums(lengths, lambda indices: [datums[n] for n in indices], example)):
        after, result = objective.backward(state, objective.prepare(batch))
        assert_matches(engine.gradients(after), gradients)
        held_out = {name: x / count for name, (x, count) in objective.score(state, objective.prepare(batch)).items()}
        assert [float(result.loss), held_out["loss"]] == pytest.approx([loss.item()] * 2, rel=1e-5)
    return {name: float(x) for name, x in result.statistics.items()}, held_out


def dpo(beta, sums, reference, lengths):
    ratios = sums - reference
    return -logsigmoid(beta * (ratios[::2] - ratios[1::2])), beta * ratios


def ipo(beta, sums, reference, lengths):
    ratios = (sums - reference) / lengths
    return (ratios[::2] - ratios[1::2] - 1 / (2 * beta)) ** 2, beta * (sums - reference)


def simpo(beta, sums, reference, lengths):
    means = sums / lengths
    return -logsigmoid(beta * (means[::2] - means[1::2] - 0.8 / beta)), beta * means


def orpo(beta, sums, reference, lengths):
    odds = (sums / lengths).exp() / (1 - (sums / lengths).exp())
    return -beta * logsigmoid((odds[::2] / odds[1::2]).log()), beta * sums / lengths


@pytest.mark.parametrize(
    ("formula", "settings"),
    [(dpo, {}), (dpo, {"sft_coef": 0.4}), (ipo, {}), (simpo, {"gamma": 0.8}), (orpo, {})],
    ids=["dpo", "dpo with sft", "ipo", "simpo", "orpo"],
)
def test_a_loss_on_pairs_has_trls_value_gradient_and_rewards(plain, trainer, formula, settings):
    ids, reply, real = plain.batch(REPLIES)
    logits = plain.logits(plain.policy, ids)
    each, reference = logprobs(logits, ids), logprobs(plain.logits(plain.reference, ids), ids)
    losses, rewards = formula(0.3, (each * reply).sum(1), (reference * reply).sum(1), reply.sum(1))
    covered, sft_coef = (real, 1) if formula is orpo else (reply, settings.get("sft_coef", 0))
    sft_loss = -(each * covered)[::2].sum() / covered[::2].sum()
    loss = losses.mean() + sft_coef * sft_loss

    engine, state, snapshot = trainer
    method, samples = opened("pairs", name=formula.__name__, beta=0.3, **settings)
    objective = method.objective(engine, snapshot)
    step, held_out = assert_trains_as(objective, engine, state, samples, loss, plain.gradients(loss, logits, ids))
    chosen, rejected = rewards.detach().numpy().reshape(-1, 2).T
    expected = {"chosen_reward": chosen.mean(), "rejected_reward": rejected.mean()}
    expected |= {"reward_margin": np.mean(chosen - rejected), "reward_accuracy": np.mean(chosen > rejected)}
    expected |= {"sft_loss": sft_loss.item()} if sft_coef else {}
    assert step == pytest.approx(expected, abs=2e-5) == {name: held_out[name] for name in expected}


@pytest.mark.parametrize("sign", [1, -1], ids=["a positive KL", "a negative KL"])
def test_kto_has_trls_value_gradient_and_kl(plain, trainer, sign):
    engine, state, _ = trainer
    ids, reply, _ = plain.batch(LABELLED)
    others, other_reply, _ = plain.batch([(row[0], LABELLED[n - 1][1]) for n, row in enumerate(LABELLED)])
    # One step on the mismatched rows, up or down, gives a reference on either side of the policy.
    logits = plain.logits(plain.policy, others)
    uphill = plain.gradients((logprobs(logits, others) * other_reply).mean(), logits, others)
    reference = {name: x - sign * 0.05 * uphill[name] for name, x in plain.policy.items()}
    first = make_engine(dataclasses.replace(plain.model, preset=reference))
    snapshot = first.snapshot(first.init())

    def ratios(logits, ids, mask):
        return ((logprobs(logits, ids) - logprobs(plain.logits(reference, ids), ids)) * mask).sum(1)

    estimate = ratios(logits, others, other_reply).mean().item()
    assert sign * estimate > 0.1
    logits, good = plain.logits(plain.policy, ids), torch.tensor([row[2] for row in LABELLED], dtype=torch.bool)
    kl, own = max(estimate, 0), ratios(logits, ids, reply)
    loss = torch.cat([1.5 * (1 - sigmoid(0.3 * (own[good] - kl))), 0.7 * (1 - sigmoid(0.3 * (kl - own[~good])))]).mean()

    method, samples = opened("labelled", name="kto", beta=0.3, desirable_weight=1.5, undesirable_weight=0.7)
    objective = method.objective(engine, snapshot)
    step, held_out = assert_trains_as(objective, engine, state, samples, loss, plain.gradients(loss, logits, ids))
    rewards = {"chosen_reward": 0.3 * own[good].mean().item(), "rejected_reward": 0.3 * own[~good].mean().item()}
    assert step == pytest.approx(rewards | {"kl": kl}, abs=2e-5) == {name: held_out[name] for name in step}


@pytest.fixture(scope="module")
def distillation(files, trainer):
    """The objective over the whole vocabulary, and the teacher's logits."""
    method, samples = opened("chats", teacher="teacher", top_k=9999, temperature=2, beta=0.3, sft_coef=0.4)
    teacher = Plain("teacher")
    logits = teacher.logits(teacher.reference, teacher.batch(REPLIES)[0]).detach()[:, :-1, :VOCAB]
    return method.objective(trainer[0], None), samples, logits


def divergence(beta, student, teacher):
    """Of log-probabilities, for each token."""
    if beta in (0, 1):
        return kl_div(*((teacher, student) if beta else (student, teacher)), reduction="none", log_target=True).sum(-1)
    mixture = (beta * teacher.exp() + (1 - beta) * student.exp()).log()
    return beta * divergence(0, mixture, teacher) + (1 - beta) * divergence(0, mixture, student)


@pytest.mark.parametrize(("beta", "top_k"), [(0.3, VOCAB), (0, VOCAB), (1, VOCAB), (0, 4)])
def test_distillation_has_the_value_and_gradient_of_trls_gkd(plain, trainer, distillation, beta, top_k):
    objective, samples, teacher = distillation
    if beta != 0.3:
        top_tokens = dataclasses.replace(objective.top_tokens, count=top_k)
        objective = dataclasses.replace(objective, loss=objective.loss.replace(beta=beta), top_tokens=top_tokens)
    ids, reply, _ = plain.batch(REPLIES)
    logits = plain.logits(plain.policy, ids)
    both = [(x / 2).softmax(-1) for x in (logits[:, :-1], teacher)]
    if top_k < VOCAB:
        kept = [x.gather(-1, teacher.topk(top_k).indices) for x in both]
        both = [torch.cat([x, 1 - x.sum(-1, keepdim=True)], -1) for x in kept]
    parts = {"divergence": divergence(beta, *map(torch.log, both)), "sft_loss": -logprobs(logits, ids)}
    parts = {name: (x * reply).sum() / reply.sum() for name, x in parts.items()}
    loss = parts["divergence"] + 0.4 * parts["sft_loss"]
    step, held_out = assert_trains_as(objective, *trainer[:2], samples, loss, plain.gradients(loss, logits, ids))
    expected = pytest.approx({name: x.item() for name, x in parts.items()}, rel=1e-5)
    assert step == expected == {name: held_out[name] for name in step}


def test_a_reverse_kl_leaves_out_the_rows_that_a_smaller_teacher_lacks(plain, trainer):
    shared = VOCAB - 3
    write_tokenizer(write_model(Path("small"), ONE_LAYER | {"hidden_size": 16, "vocab_size": shared}))
    teacher, (ids, reply, _) = Plain("small"), plain.batch(REPLIES)
    logits = plain.logits(plain.policy, ids)
    both = [x[:, :-1, :shared].log_softmax(-1) for x in (logits, teacher.logits(teacher.reference, ids))]
    loss = (divergence(1, *both) * reply).sum() / reply.sum()
    (engine, state, _), (method, samples) = trainer, opened("chats", teacher="small", beta=1, top_k=1000)
    objective = method.objective(engine, None)
    after, result = objective.backward(state, objective.prepare(samples))
    assert float(result.loss) == pytest.approx(loss.item(), rel=1e-5)
    assert_matches(engine.gradients(after), plain.gradients(loss, logits, ids))


def test_a_reward_model_has_the_scores_and_gradient_of_its_export_in_transformers(files, tmp_path):
    method, samples = opened("pairs", name="reward", center_coef=0.2)
    engine = make_engine(method.model, donate=False)
    state = engine.init()
    jengine.export_model(tmp_path, engine, state)
    theirs, loading = transformers.AutoModelForSequenceClassification.from_pretrained(
        tmp_path, output_loading_info=True
    )
    assert not any(loading.values()) and theirs.config.architectures == [type(theirs).__name__]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    theirs.get_input_embeddings().padding_idx = None  # The pad token also ends turns, and jengine trains its row.
    chats = [[{"role": "user", "content": a}, {"role": "assistant", "content": b}] for a, b in REPLIES]
    scores = theirs.double()(**tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")).logits[:, 0]
    loss = -logsigmoid(scores[::2] - scores[1::2]).mean() + 0.2 * ((scores[::2] + scores[1::2]) ** 2).mean()
    loss.backward()
    gradients = {name: x.grad.numpy() for name, x in theirs.named_parameters()}
    gradients["heads.score.kernel"] = gradients.pop("score.weight").T

    step, held_out = assert_trains_as(method.objective(engine, None), engine, state, samples, loss, gradients)
    assert [step["chosen_reward"], held_out["rejected_reward"]] == pytest.approx(
        scores.detach().reshape(-1, 2).mean(0).tolist(), abs=1e-5
    )


@pytest.mark.meshes
@pytest.mark.parametrize(
    ("data", "loss"), [("pairs", {"name": "ipo", "sft_coef": 0.3}), ("chats", {"teacher": "narrow", "beta": 0.3})]
)
def test_an_moe_on_a_mesh_has_the_gradient_of_one_device(files, data, loss):
    moe = ONE_LAYER | EXPERTS | {"model_type": "qwen3_moe", "num_experts": 4, "router_aux_loss_coef": 0.01}
    write_tokenizer(write_model(files / "narrow", moe | {"hidden_size": 16}))
    method, samples = opened(data, write_tokenizer(write_model(files / "moe", moe)), **loss)

    def gradients(**mesh):
        engine = make_engine(method.model, mesh=mesh)
        state = engine.init()
        objective = method.objective(engine, engine.snapshot(state))
        return engine.gradients(objective.backward(state, objective.prepare(samples))[0])

    assert_matches(gradients(data=2, context=2, expert=2), gradients())


@pytest.mark.parametrize(("data", "name"), [("pairs", "dpo"), ("pairs", "orpo"), ("labelled", "kto")])
def test_new_lengths_compile_nothing_and_a_batch_of_skipped_rows_has_no_weight(files, trainer, data, name):
    engine, state, snapshot = trainer
    method, samples = opened(data, name=name, sft_coef=None if name == "kto" else 1)
    objective = method.objective(engine, snapshot)
    objective.backward(state, objective.prepare(samples[:2]))
    with compilations() as compiled:
        objective.backward(state, objective.prepare(samples[1:3]))
    assert not compiled

    blank = [
        dataclasses.replace(x, loss_fn_inputs=x.loss_fn_inputs | {"weights": 0 * x.loss_fn_inputs["weights"]})
        for x in samples[0]
    ]
    after, result = objective.backward(state, objective.prepare([tuple(blank)]))
    assert (result.loss, result.weight_sum) == (0, 0) and not any(result.statistics.values())
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(after.accumulator))


def test_ktos_mismatched_rows_are_cut_to_the_longest_that_a_row_may_be(files, trainer, monkeypatch):
    engine, state, snapshot = trainer
    method, samples = opened("labelled", name="kto", max_length=31)
    objective = method.objective(engine, snapshot)
    prepared, seen, collate = objective.prepare([samples[4], samples[2]]), [], engine.collate
    monkeypatch.setattr(engine, "collate", lambda datums: collate(seen.append(datums) or datums))
    objective.score(state, prepared)
    decode = transformers.AutoTokenizer.from_pretrained("base").decode
    inputs = [x.loss_fn_inputs for x in seen[0]]
    assert [decode(x["target_tokens"][x["weights"] > 0]) for x in inputs] == ["nobody<|end|>", "maybe so"]
    assert decode(inputs[1]["target_tokens"]) == "user\nwho<|end|>\n<|start|>assistant\nmaybe so\n"


def test_a_family_without_a_classifier_in_transformers_exports_the_head_apart(files, tmp_path):
    folder = write_tokenizer(write_model(tmp_path / "granite", ONE_LAYER | {"model_type": "granite"}))
    engine = make_engine(opened("pairs", folder, name="reward")[0].model)
    jengine.export_model(tmp_path / "out", engine, engine.init())
    assert "score.weight" not in load_file(tmp_path / "out/model.safetensors")
    save_file({"heads.score.kernel": np.ones((32, 1), np.float32)}, tmp_path / "out/heads/heads.safetensors")
    assert (opened("pairs", tmp_path / "out", name="reward")[0].model.preset["heads.score.kernel"] == 1).all()
