"""Compile the configs that save most memory, each for its card, and hold `jengine plan` to the compiler's figure."""

import pytest
from compiling import CONFIGS, MARKS, compile_step, cut

from jengine.cards import CARDS, GIB
from jengine.cli.plan import plan
from jengine.cli.workloads import QWEN3_8B
from jengine.recipes.config.load import load_config
from support import write_config

pytestmark = MARKS
QWEN = cut(QWEN3_8B, num_hidden_layers=3)
GPT_OSS = {"model_type": "gpt_oss", "num_local_experts": 32, "quantization_config": {"quant_method": "mxfp4"}}
GPT_OSS = cut(GPT_OSS | {"num_hidden_layers": 24}, num_hidden_layers=2)
ON_HOST = r"= \((\w+\[[\d,]+\])\{[\d,]+:S\(5\)\}, .* copy-start\("


def compiled_as_planned(folder, caplog, name, model, card, verb="forward_backward"):
    config = load_config(
        CONFIGS / f"{name}.yaml", [f"model.name={write_config(folder, model)}", "model.dtype=bfloat16"]
    )
    figures = plan(config, gpu=card)
    program = compile_step(config, figures["devices"], verb, card)
    workspace = figures["memory_bytes"].pop("cuDNN's workspace", 0) / GIB
    planned, on_host = (sum(figures[part].values()) / GIB for part in ("memory_bytes", "host_bytes"))
    print(f"{name}: {program.gib:.1f} GiB, {planned:.1f} planned, workspace {workspace:.1f}, host {on_host:.1f}")
    assert figures["fits"] and program.gib + workspace < 0.9 * CARDS[card].memory_gib
    assert "slow" not in caplog.text
    return program, planned, figures


@pytest.mark.parametrize(
    ("name", "card"),
    [("qwen3-8b-qlora-128k-1x4090", "rtx4090"), ("qwen3-8b-qlora-500k-1xh100", "h100"), ("qwen3-8b-2m-8xh100", "h100")],
)
def test_a_long_sample_fits_and_only_the_layers_inputs_go_to_the_host(tmp_path, caplog, name, card):
    program, planned, figures = compiled_as_planned(tmp_path, caplog, name, QWEN, card)
    assert planned == pytest.approx(program.gib, rel=0.1)
    tokens, layers = figures["microbatch_tokens"] // figures["devices"], QWEN["num_hidden_layers"]
    assert program.matches(ON_HOST) == {f"bf16[{tokens},4096]": layers}
    assert figures["host_bytes"] == {"saved activations": layers * tokens * 4096 * 2}
    assert not program.count(f"[{tokens},12288]")
    # Of the copies each way, only those at the turn from forwards to backwards may have no work beside them.
    assert sum(program.matches(r" copy-start\(.*\n.* (copy-done)\(").values()) <= 2


def test_gpt_oss_fits_a_4090_on_its_stored_weights(tmp_path, caplog):
    program, planned, _ = compiled_as_planned(tmp_path, caplog, "gpt-oss-20b-lora-1x4090", GPT_OSS, "rtx4090")
    assert planned == pytest.approx(program.gib, rel=0.1)


def test_every_weight_trains_on_one_card_with_the_optimizer_on_the_host(tmp_path, caplog):
    step, planned, _ = compiled_as_planned(tmp_path, caplog, "qwen3-8b-offload-1xh100", QWEN, "h100")
    update, _, _ = compiled_as_planned(tmp_path, caplog, "qwen3-8b-offload-1xh100", QWEN, "h100", "optim_step")
    assert planned == pytest.approx(max(step.gib, update.gib), rel=0.1)
    # Each matrix goes back with its two moments.
    assert update.matches(ON_HOST).total() == 3 * (7 * QWEN["num_hidden_layers"] + 2)
