"""The benchmark's `sample` workload. test_gpu_record.py has its peer."""

import json

import numpy as np
import pytest

import jengine
from gpu import workloads
from jengine.cli import bench_sample
from jengine.cli.main import main
from jengine.cli.workloads import QWEN3_1_7B, SAMPLING, Rollout, Sampling
from support import write_config


def test_the_rollouts_have_the_stated_lengths_and_shrink_in_proportion():
    full, shrunken = SAMPLING.rollouts(1000), SAMPLING.rollouts(50, max_length=256)
    lengths = np.array([x.lengths for x in full])
    assert lengths.shape == (32, 8) and lengths.max() == 2048 and np.median(lengths) == pytest.approx(400, rel=0.1)
    assert np.mean([len(x.prompt) for x in full]) == pytest.approx(300, rel=0.05)
    np.testing.assert_array_equal([x.lengths for x in shrunken], np.ceil(lengths / 8))


def test_the_bytes_are_the_weights_at_each_step_and_each_tokens_keys_and_values(tmp_path):
    model = jengine.load_model(write_config(tmp_path, QWEN3_1_7B), pretrained=False, dtype="bfloat16")
    weights, of_place = 2 * 1_720_574_976, 28 * 2 * 8 * 128 * 2
    assert bench_sample.bytes_read(model, [Rollout([0] * 10, [3, 1])]) == 3 * weights + (10 + 11 + 12 + 10) * of_place


def test_the_command_counts_every_devices_sampled_tokens(capsys, monkeypatch):
    monkeypatch.setattr(bench_sample, "SAMPLING", few := Sampling(prompts=1))
    assert main(workloads.arguments("sample", rehearsal=True)) == 0
    figures = json.loads(capsys.readouterr().out)
    tokens = figures["devices"] * sum(sum(x.lengths) for x in few.rollouts(512, 16))
    assert figures["tokens_per_second"] == pytest.approx(tokens / figures["step_seconds"][-1], rel=0.1)
    assert figures["gb_per_second"] > 0 and figures["bandwidth_share"] is None  # A CPU has no known bandwidth.


@pytest.mark.parametrize(
    ("words", "message"),
    [(["sample", "--own-jit"], "does not train"), (["sample", "--steps", "2"], "warm-up"), (["sampel"], "sample")],
)
def test_what_cannot_be_timed_is_refused(capsys, words, message):
    assert main(["bench", *words]) == 2
    assert message in capsys.readouterr().err
