"""How `released/surface.json`, `released/resumed.json` and `released/files` were made. The rows are model-written.

    git worktree add ../release f48df0a
    JAX_PLATFORMS=cpu PYTHONPATH=../release:../release/models:tests python tests/compat/record.py

They must work for ever: never make them again with a later jengine. The rest of `released/` is copied from that
commit's `examples/` and `docs/adding-a-model.md`.
"""

import contextlib
import json
import shutil
import string
import subprocess
import tempfile
from pathlib import Path

from tokenizers import Tokenizer, decoders, models

import jengine
from compat import RELEASED, runs, surface

LETTERS = string.ascii_lowercase + string.digits + " +"
# It shows the date, which a resumed run reads from its run.json.
TEMPLATE = (
    "{{ strftime_now('%y%j') }}{% for m in messages %}<start>{{ m.role[0] }} {{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<start>a {% endif %}"
)
# FP8 needs sides that are multiples of 16.
SIZES = {"vocab_size": len(LETTERS) + 2, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "tie_word_embeddings": True, "initializer_range": 0.3}
MODELS = {
    "dense": SIZES | {"model_type": "llama", "num_key_value_heads": 1},
    # This family has a link of its own in the Optax chain.
    "moe": SIZES
    | {"model_type": "deepseek_v3", "first_k_dense_replace": 0, "n_routed_experts": 4, "num_experts_per_tok": 2}
    | {"n_group": 1, "topk_group": 1, "moe_intermediate_size": 4, "q_lora_rank": None, "kv_lora_rank": 4}
    | {"qk_nope_head_dim": 4, "qk_rope_head_dim": 4, "v_head_dim": 8},
}
OPPOSITES = {"hot": "cold", "up": "down", "wet": "dry", "old": "new", "fast": "slow", "big": "small", "day": "night"}
ADAPTER_TOKENS = [38, 20, 36, 7, 14, 19, 39]


def write_model(name, config):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        engine = jengine.Engine(jengine.load_model(folder, pretrained=False))
        jengine.export_model(name, engine, engine.init())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(LETTERS)}, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(["<start>", "<end>"])
    tokenizer.save(f"{name}/tokenizer.json", pretty=False)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<end>", "chat_template": TEMPLATE}
    Path(name, "tokenizer_config.json").write_text(json.dumps(settings))


def write_rows():
    chats = [
        {"messages": [{"role": "user", "content": word}, {"role": "assistant", "content": opposite}]}
        for word, opposite in OPPOSITES.items()
    ]
    pairs = [{"prompt": word, "chosen": opposite, "rejected": word} for word, opposite in OPPOSITES.items()]
    for name, rows in (("chats.jsonl", chats), ("pairs.jsonl", pairs)):
        Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("sums.csv").write_text("question,answer\n" + "".join(f"{n}+{n},is {2 * n}\n" for n in range(4, 7)))


def write_stopped_run(name):
    def stop(info):
        if info.step == runs.STOPPED_AFTER:
            raise InterruptedError

    with contextlib.suppress(InterruptedError):
        jengine.train(runs.CONFIGS[name], [runs.Steps(), stop])
    Path(name, ".lock").unlink(missing_ok=True)


def resume_runs(files):
    """What the release itself makes of each stopped run. The adapter that it exports joins `files`."""
    resumed = {}
    with tempfile.TemporaryDirectory() as copy, contextlib.chdir(copy):
        shutil.copytree(files, copy, dirs_exist_ok=True, symlinks=True)
        for name, config in runs.CONFIGS.items():
            jengine.train(config, [runs.Steps()])
            written = sorted(path.name for path in Path(name).iterdir() if not path.name.startswith("."))
            resumed[name] = {"metrics": runs.metrics(name), "files": written}
        shutil.copytree("lora_dpo/adapter", files / "adapter")
    engine = jengine.Engine(jengine.load_model("dense", lora="adapter"))
    [output] = engine.forward(engine.init(), [jengine.Datum.from_tokens(ADAPTER_TOKENS)]).outputs
    return resumed | {"adapter": {"tokens": ADAPTER_TOKENS, "logprobs": output["logprobs"].tolist()}}


def write_json(path, parts):
    """Two levels of keys, with a line for each entry."""
    lines = {
        name: ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in part.items())
        for name, part in parts.items()
    }
    path.write_text("{\n" + ",\n".join(f'"{name}": {{\n{text}\n}}' for name, text in lines.items()) + "\n}\n")


def main():
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=Path(jengine.__file__).parent, text=True)
    if not commit.startswith("f48df0a"):
        raise SystemExit(f"expected the jengine of commit f48df0a, got {jengine.__file__}")
    # The release writes the model's absolute path into checkpoints and adapters. These must move, so keep it relative.
    jengine.Model.origin = property(lambda model: model.name)
    files = RELEASED.resolve() / "files"
    files.mkdir()
    with contextlib.chdir(files):
        for name, config in MODELS.items():
            write_model(name, config)
        write_rows()
        for name in runs.CONFIGS:
            write_stopped_run(name)
        resumed = resume_runs(files)
    write_json(RELEASED / "resumed.json", resumed)
    write_json(RELEASED / "surface.json", {name: describe() for name, describe in surface.PARTS.items()})


if __name__ == "__main__":
    main()
