"""The settings of `jengine train`."""

import inspect
from pathlib import Path

import numpy as np
import pytest

import jengine
from jengine.recipes.config.load import KEYS, load_config
from jengine.recipes.config.model import LoraConfig, ModelConfig
from jengine.recipes.config.schema import MeshConfig, OptimizerConfig, TrainConfig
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
        ("train.steps=[", "train.steps: not valid YAML"),
    ],
)
def test_a_bad_setting_is_named(assignment, message):
    with pytest.raises(jengine.ConfigError, match=message):
        load_config({}, [*REQUIRED, assignment])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "model.name is required; data.train is required"),
        ("- a", "expected `key: value` lines"),
        ("train:\n\tsteps: 1", "line 2: not valid YAML"),
        ("train: {steps: 1}\ntrain: {seed: 1}", "line 2: .*'train' appears twice"),
        ("a: !!python/object:os.getcwd {}", "not valid YAML"),
        ("a: &a {b: *a}", "nested too deeply"),
        ("#" * 2**21, "larger than the limit"),
        ("train:\n  steps:\xa01\n  seed: 1", "line 3: .*no-break space"),
    ],
    ids=range(8),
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
        (ModelConfig, "load_model", "dtype pretrained fp8 kernels"),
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
