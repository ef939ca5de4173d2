"""The settings of `jengine train`."""

import inspect
from pathlib import Path

import numpy as np
import pytest

import jengine
from jengine.recipes.config.hints import OTHER_NAMES
from jengine.recipes.config.load import KEYS, load_config
from jengine.recipes.config.model import LoraConfig, ModelConfig
from jengine.recipes.config.schema import MeshConfig, OptimizerConfig, TrainConfig
from jengine.recipes.config.steps import count_steps
from jengine.recipes.optimizer import schedule

ROOT = Path(__file__).parent.parent
REQUIRED = ["model.name=m", "data.train=rows.jsonl"]


def test_overrides_replace_single_values_of_the_file(tmp_path):
    (tmp_path / "run.yaml").write_text(
        "\ufeffmodel: {name: m, overrides: {rms_norm_eps: 1e-5}}\ndata.train: a.jsonl\n"
        "train: {epochs: 3, seed: 010}\noptimizer: {learning_rate: 1e-5, beta1: 0.8}\nmesh:\n"
    )
    overrides = ["train.steps=7", "optimizer.learning_rate=3e-4", "output_dir=2024", "data.eval=a: #b=c"]
    config = load_config(tmp_path / "run.yaml", overrides)
    assert (config.optimizer.learning_rate, config.optimizer.beta1) == (3e-4, 0.8)
    assert (config.train.steps, config.train.epochs, config.train.seed) == (7, None, 10)
    assert (config.output_dir, config.data.eval, config.data.train) == (Path("2024"), Path("a: #b=c"), Path("a.jsonl"))
    assert config.model.overrides == {"rms_norm_eps": 1e-5}


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("optimizer.learning_rat=1", "unknown key 'optimizer.learning_rat'; did you mean 'optimizer.learning_rate'"),
        ("optimiser.learning_rate=1", "did you mean 'optimizer.learning_rate'"),
        ("train.learning_rate=1", "did you mean 'optimizer.learning_rate'"),
        ("batch_size=1", "did you mean 'train.batch_size'"),
        ("train.steps=0", "train.steps: .*greater than 0, got 0"),
        ("train.steps=1.5", "train.steps: .*integer"),
        ("train.steps=true", "train.steps: expected a number"),
        ("optimizer.learning_rate=nan", "optimizer.learning_rate: "),
        ("model.dtype=fp16", "model.dtype: .*'float32' or 'bfloat16'"),
        ("output_dir=", "output_dir: expected a path"),
        ("train=5", "train: expected a section"),
        ("train.steps", "expected key=value"),
        ("train.epochs=1e308", "train.epochs=1e.308 is too large"),
        ("train.steps=99999999999", "train.steps=99999999999 is too large.*set optimizer.warmup_steps"),
        ("optimizer.warmup_steps=99999999999", "optimizer.warmup_steps: .*2147483647"),
        ("train.batch_size=" + "9" * 400, "train.batch_size: expected a number of at most"),
        ("train.microbatch_tokens=1000000000", "train.microbatch_tokens: expected at most"),
        ("optimizer.learning_rate=1e39", "optimizer.learning_rate: expected a number of at most"),
        ("optimizer.max_grad_norm=1e308", "optimizer.max_grad_norm: expected a number of at most"),
        ("train.dpo_beta=1e308", "train.dpo_beta: expected a number of at most"),
        ("optimizer.beta2=0.99999999", "optimizer.beta2: .*below 1 in float32"),
        ("log.samples=100000", "log.samples: .*64"),
        ("train.packing=!!bool 3", "train.packing: not valid YAML"),
        ("output_dir=a\0b", "output_dir: expected a path"),
        ("train.steps=[", "train.steps: not valid YAML"),
    ],
    ids=lambda text: text[:40].replace("\0", ""),
)
def test_a_bad_setting_is_named(assignment, message):
    with pytest.raises(jengine.ConfigError, match=message):
        load_config({}, [*REQUIRED, assignment])


@pytest.mark.parametrize(
    ("assignments", "steps"),
    [
        ("train.steps=1000000000000 optimizer.warmup_steps=100 checkpoint.every=100000000000000000000", 10**12),
        ("train.steps=7 train.epochs=1e308 optimizer.warmup_steps=2147483647", 7),
        ("train.epochs=1e-300 optimizer.skip_grad_norm=1e308 train.microbatch_tokens=1073741824", 1),
        ("train.epochs=2.5 train.batch_size=1000000000000", 8),
    ],
)
def test_large_numbers_that_can_work_are_taken(assignments, steps):
    assert count_steps(load_config({}, [*REQUIRED, *assignments.split()]), steps_per_epoch=3) == steps


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("optimizer.lr", "optimizer.learning_rate"),
        ("model.lora.r", "model.lora.rank"),
        ("model.lora.lora_alpha", "model.lora.alpha"),
        ("peft_config.r", "model.lora.rank"),
        ("lora_r", "model.lora.rank"),
        ("num_train_epochs", "train.epochs"),
        ("train.per_device_train_batch_size", "train.batch_size"),
        ("base_model", "model.name"),
        ("sequence_len", "data.max_length"),
        ("val_set_size", "data.eval_share"),
        ("chat_template_kwargs.enable_thinking", "data.template_args"),
        ("adapter", "model.adapter"),
        ("optimiser.name", "optimizer.name"),
    ],
)
def test_another_trainers_key_suggests_ours(given, meant):
    with pytest.raises(jengine.ConfigError, match=f"unknown key '{given}'; did you mean '{meant}'"):
        load_config({}, [*REQUIRED, f"{given}=1"])


def test_each_hint_leads_to_one_key_that_exists():
    names = " ".join(OTHER_NAMES.values()).split()
    assert OTHER_NAMES.keys() <= set(KEYS) and len(names) == len(set(names))


@pytest.mark.parametrize("form", ["[{}]", "{{<<: [{}]}}"], ids=["lists", "merge keys"])
def test_aliases_that_would_fill_the_memory_are_refused(tmp_path, form):
    levels = [f"&a{n} " + form.format(", ".join([f"*a{n - 1}"] * 9)) for n in range(1, 40)]
    value = f"[&a0 {{x: 1}}, {', '.join(levels)}]"
    (tmp_path / "run.yaml").write_text(f"model.overrides.x: {value}")
    for source, more in ((tmp_path / "run.yaml", []), ({}, [f"model.overrides.x={value}"])):
        with pytest.raises(jengine.ConfigError, match="its aliases stand for more than the limit"):
            load_config(source, [*REQUIRED, *more])


def test_ordinary_aliases_are_read(tmp_path):
    (tmp_path / "run.yaml").write_text("train: {eval_every: &often 50}\ncheckpoint: {<<: {keep: 2}, every: *often}")
    config = load_config(tmp_path / "run.yaml", REQUIRED)
    assert (config.checkpoint.every, config.checkpoint.keep) == (50, 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "model.name is required; data.train is required"),
        ("- a", "expected `key: value` lines"),
        ("train:\n\tsteps: 1", "line 2: not valid YAML"),
        ("train: {steps: 1}\ntrain: {seed: 1}", "line 2: .*'train' appears twice"),
        ("a: !!python/object:os.getcwd {}", "not valid YAML"),
        ("a: &a {b: *a}", "nested too deeply"),
        ("a: &a [*a, *a]", "nested too deeply"),
        ("a: " + "[" * 10**5, "nested too deeply"),
        ("".join(f"k{n}: 1\n" for n in range(500)), "and 482 more$"),
        ("#" * 2**21, "larger than the limit"),
        ("train:\n  steps:\xa01\n  seed: 1", "line 3: .*no-break space"),
    ],
    ids=range(11),
)
def test_a_bad_file_is_refused(tmp_path, text, message):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(jengine.ConfigError, match=message):
        load_config(tmp_path / "run.yaml")


@pytest.mark.parametrize(
    ("decay", "falling"),
    [("linear", [0.85, 0.7, 0.55, 0.4]), ("cosine", [0.91213, 0.7, 0.48787, 0.4]), ("constant", [1, 1, 1, 1])],
)
def test_the_rate_warms_up_and_then_decays(decay, falling):
    rate = schedule(OptimizerConfig(learning_rate=2, warmup_steps=2, decay=decay, final_ratio=0.4), steps=6)
    np.testing.assert_allclose([rate(done) / 2 for done in range(6)], [0.5, 1, *falling], rtol=1e-5)


@pytest.mark.parametrize("path", sorted(filter(Path.is_file, ROOT.glob("configs/**/*"))), ids=lambda path: path.name)
def test_every_shipped_config_loads(path):
    assert load_config(path).output_dir.parent == Path("runs")


def test_patterns_keep_their_dots_and_dollar_braces_are_plain_text(tmp_path):
    (tmp_path / "run.yaml").write_text("optimizer.learning_rate_scales: {visual.blocks: 0.1}\noutput_dir: ${run}/${")
    config = load_config(tmp_path / "run.yaml", [*REQUIRED, "optimizer.learning_rate_scales.mlp.gate=2"])
    assert config.optimizer.learning_rate_scales == {"visual.blocks": 0.1, "mlp.gate": 2}
    assert config.output_dir == Path("${run}/${")


@pytest.mark.parametrize(
    ("section", "function", "keys"),
    [
        (LoraConfig, "Lora", "rank alpha targets experts"),
        (MeshConfig, "make_mesh", "data replica pipeline context expert"),
        (ModelConfig, "load_model", "dtype pretrained fp8 fp8_experts kernels"),
        (OptimizerConfig, "Engine", "max_grad_norm skip_grad_norm"),
        (TrainConfig, "Engine", "microbatch_tokens packing recompute pipeline_chunks context_strategy"),
    ],
)
def test_a_key_has_the_default_of_the_argument_that_it_sets(section, function, keys):
    """The schema repeats these defaults, so that reading a config does not import JAX."""
    parameters = inspect.signature(getattr(jengine, function)).parameters
    for key in keys.split():
        assert section.model_fields[key].default == parameters[key].default, key


def test_every_key_is_documented():
    manual = (ROOT / "docs/reference/configuration.md").read_text()
    assert [key for key in KEYS if f"`{key}`" not in manual] == []
