"""`jengine train` and `eval` with the losses other than cross-entropy and DPO: runs, resumes, exports and refusals."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

import children
import jengine
from image_support import noise
from image_support import write_model as write_vision_config
from jengine.cli.eval import eval_config
from jengine.cli.main import main
from jengine.recipes import setup
from jengine.recipes.config.load import read_settings
from jengine.recipes.output.record import report_changes
from resharding import write_model
from support import TINY, chat, make_mesh, write_config, write_rows, write_tokenizer

ONE_LAYER = TINY | {"num_hidden_layers": 1}
PAIRS = [{"prompt": "n" * n, "chosen": "yes", "rejected": "no" * n} for n in range(1, 5)]
LABELLED = [
    {"prompt": x["prompt"], "completion": x[side], "label": side == "chosen"} for x in PAIRS for side in list(x)[1:]
]
COMMON = "model.name=base train.steps=6 train.batch_size=4 checkpoint.every=3 optimizer.learning_rate=0.01 "
COMMON += "optimizer.eps=1e-4"
RUNS = {
    "reward": "loss.name=reward data.train=pairs.jsonl data.eval=pairs.jsonl model.lora.rank=2",
    "kto": "loss.name=kto loss.beta=0.5 data.train=labelled.jsonl data.eval=labelled.jsonl",
    "distillation": "loss.teacher=teacher data.train=chats.jsonl data.eval=chats.jsonl",
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("objective_runs")
    write_tokenizer(write_model(folder / "base", ONE_LAYER | {"tie_word_embeddings": False}))
    write_tokenizer(write_model(folder / "teacher", ONE_LAYER | {"hidden_size": 16}))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "base")
    tokenizer.add_tokens(["<|other|>"])
    tokenizer.save_pretrained(folder / "grown")
    write_rows(folder / "pairs.jsonl", PAIRS)
    write_rows(folder / "labelled.jsonl", LABELLED)
    write_rows(folder / "chats.jsonl", [chat(x["prompt"], x["rejected"]) for x in PAIRS])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(setup, "make_mesh", lambda **_: make_mesh())
        patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        patch.chdir(folder)
        yield folder


def train(name, *more):
    return main(["train", *COMMON.split(), *RUNS[name].split(), f"output_dir=runs/{name}", *more])


def metrics(name):
    with open(f"runs/{name}/metrics.jsonl") as file:
        return [json.loads(line) for line in file]


def scored(capsys, *words):
    capsys.readouterr()
    assert main(["eval", *words, "--json"]) == 0
    return {name: x for name, x in json.loads(capsys.readouterr().out).items() if name != "files"}


def held_out(line):
    return pytest.approx({name[5:]: x for name, x in line.items() if name.startswith("eval_")}, abs=1e-5)


@pytest.fixture(scope="module")
def reward_run(files):
    assert train("reward") == 0
    return files / "runs/reward"


def test_a_reward_model_learns_and_its_export_scores_alike_in_transformers_and_in_eval(reward_run, capsys):
    first, *_, last = metrics("reward")
    assert last["eval_loss"] < 0.5 * first["initial_eval_loss"] and last["eval_reward_accuracy"] == 1
    assert main(["export", str(reward_run), "again"]) == 0
    for name in ("config.json", "model.safetensors"):
        assert (reward_run.parent.parent / "again" / name).read_bytes() == (reward_run / "model" / name).read_bytes()

    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(reward_run / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(reward_run / "model")
    for side in ("chosen", "rejected"):
        chats = [chat(pair["prompt"], pair[side])["messages"] for pair in PAIRS]
        with torch.no_grad():
            scores = theirs(**tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")).logits
        assert scores.mean().item() == pytest.approx(last[f"eval_{side}_reward"], abs=1e-5)
    assert scored(capsys, "model.name=again", "data.eval=pairs.jsonl") == held_out(last)


def test_a_reward_models_adapter_brings_its_head(reward_run, capsys):
    found = scored(capsys, f"model.name={reward_run}/adapter", "data.eval=pairs.jsonl")
    assert found == held_out(metrics("reward")[-1])


@pytest.mark.parametrize("name", RUNS)
def test_a_run_learns_resumes_to_the_same_weights_and_its_checkpoint_scores_alike(files, capsys, monkeypatch, name):
    assert train(name) == 0
    lines, weights = metrics(name), load_file(f"runs/{name}/model/model.safetensors")
    assert lines[-1]["eval_loss"] < 0.8 * lines[0]["initial_eval_loss"]
    for part in ("checkpoints/step-6", "model"):
        shutil.rmtree(f"runs/{name}/{part}")
    assert train(name) == 0
    assert [x["loss"] for x in metrics(name)] == [x["loss"] for x in lines]
    np.testing.assert_equal(load_file(f"runs/{name}/model/model.safetensors"), weights)
    [data] = [word for word in RUNS[name].split() if word.startswith("data.eval")]
    with monkeypatch.context() as patch:
        patch.chdir("runs")  # The run named its teacher by a relative path.
        words = f"checkpoint.weights_from={name}", data.replace("=", "=../")
        assert scored(capsys, *words) == held_out(lines[-1])

    if name == "distillation":
        changed = {key: 2 * x for key, x in load_file("teacher/model.safetensors").items()}
        save_file(changed, shutil.copytree(files / "teacher", files / "other") / "model.safetensors")
        assert train(name, "loss.teacher=other") == 2
        assert "a different run (the checksum of the teacher's weights was" in capsys.readouterr().err


@pytest.mark.meshes
def test_kto_on_two_processes_matches_one(files, tmp_path):
    """A mismatched row takes its prompt and its reply from different processes."""
    words = ["-m", "jengine", "train", *COMMON.split(), *RUNS["kto"].split(), "output_dir=runs/two"]
    words += ["--coordinator-address", f"127.0.0.1:{children.free_port()}", "--num-processes", 2]
    logs = [tmp_path / f"{own}.log" for own in range(2)]
    job = [children.start([*words, "--process-id", own], logs[own], {}) for own in range(2)]
    try:
        assert children.statuses(job) == [0, 0], "\n".join(log.read_text() for log in logs)
    finally:
        for child in job:
            child.kill()
    assert train("kto") == 0
    one, two = metrics("kto"), metrics("two")
    assert any(line["kl"] > 0 for line in one)
    for key in ("loss", "grad_norm", "kl"):
        assert [x[key] for x in two] == pytest.approx([x[key] for x in one], rel=1e-4, abs=1e-5), key


def test_another_loss_or_setting_does_not_take_over_a_run(reward_run, capsys):
    assert train("reward", "loss.name=simpo") == 2
    assert "loss.name was 'reward' and is now 'simpo'" in capsys.readouterr().err
    assert train("reward", "loss.center_coef=0.1") == 2
    assert "a finished run (loss.center_coef was None and is now 0.1)" in capsys.readouterr().err


def train_dpo(*more):
    words = "train model.name=base data.train=pairs.jsonl train.steps=1 train.batch_size=4 loss.beta=0.2"
    return main([*words.split(), "output_dir=runs/dpo", *more])


@pytest.fixture(scope="module")
def dpo_run(files):
    assert train_dpo() == 0
    return files / "runs/dpo"


def test_a_dpo_runs_settings_do_not_reach_another_loss_in_eval(dpo_run, capsys):
    words = f"checkpoint.weights_from={dpo_run}", "data.eval=chats.jsonl"
    model = transformers.AutoModelForCausalLM.from_pretrained(dpo_run / "model")
    tokenizer, losses = transformers.AutoTokenizer.from_pretrained("base"), []
    for pair in PAIRS:
        prompt = tokenizer.encode(f"<|start|>user\n{pair['prompt']}<|end|>\n<|start|>assistant\n")
        ids = torch.tensor(prompt + tokenizer.encode(f"{pair['rejected']}<|end|>"))
        each = torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
        losses += each[len(prompt) - 1 :].tolist()
    assert scored(capsys, *words)["loss"] == pytest.approx(np.mean(losses), rel=1e-5)
    assert main(["eval", *words, "loss.beta=0.7"]) == 2
    assert "loss.beta is no setting of cross_entropy" in capsys.readouterr().err
    assert eval_config(read_settings({}, words)).loss.beta == 0.2
    assert eval_config(read_settings({}, [*words, "loss.teacher=teacher"])).loss.beta is None


def test_a_refusal_names_the_loss_that_the_data_implied(dpo_run, capsys):
    assert train_dpo("loss.name=ipo") == 2
    assert "(loss.name was 'dpo' and is now 'ipo')" in capsys.readouterr().err


def test_what_an_older_record_lacks_had_its_default(dpo_run, caplog):
    now, before = (json.loads((dpo_run / "run.json").read_text()) for _ in range(2))
    del before["config"]["loss"], before["config"]["rl"], before["config"]["train"]["packing"]
    now["config"]["train"]["packing"] = False
    report_changes(before, now)
    changes = "train.packing was True and is now False; loss.beta was None and is now 0.2"
    assert caplog.messages == [f"resuming with changed settings: {changes}"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("data.train=chats.jsonl loss.name=ipo", "loss.name=ipo needs preference pairs"),
        ("loss.teacher=teacher", "loss.name=distillation cannot train on preference pairs"),
        ("loss.name=kto", "line 1: loss.name=kto needs a true or false under 'label'"),
        ("loss.gamma=1", "loss.gamma is no setting of dpo; leave it out, or set loss.name to: simpo"),
        ("data.train=chats.jsonl loss.beta=1", "loss.beta is no setting of cross_entropy"),
        ("loss.name=ipo loss.beta=0", "loss.beta: for ipo, expected a positive number"),
        ("loss.name=distillation", "needs loss.teacher"),
        ("loss.teacher=teacher loss.beta=2", "expected a number from 0 to 1"),
        ("data.train=chats.jsonl loss.teacher=./absent", "loss.teacher: model './absent': no such folder"),
        ("data.train=chats.jsonl loss.teacher=teacher model.tokenizer=grown", "1 differ, first '<|other|>'"),
        ("data.train=labelled.jsonl loss.name=kto train.batch_size=1", "set train.batch_size to 2 or more"),
        ("loss.name=reward log.samples=1 data.eval=pairs.jsonl", "a reward model writes no text"),
        ("loss.name=reward train.microbatch_tokens=64", "would not fit train.microbatch_tokens=64"),
        ("loss_type=ipo", "did you mean 'loss.name'?"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(files, capsys, words, message):
    assert main(["train", "model.name=base", "data.train=pairs.jsonl", "output_dir=refused", *words.split()]) == 2
    assert message in capsys.readouterr().err and not (files / "refused").exists()


def test_a_model_without_a_head_gives_no_random_scores(files, capsys):
    assert main(["eval", "model.name=base", "loss.name=reward", "data.eval=pairs.jsonl"]) == 2
    assert "base has no head to score with" in capsys.readouterr().err


def test_images_are_refused_where_a_loss_cannot_take_them(files, tmp_path):
    noise(8, 8).save(tmp_path / "cat.png")
    model, shown = write_vision_config(tmp_path, "qwen3_vl"), {"images": ["cat.png"]}
    teacher = write_config(tmp_path / "teacher", ONE_LAYER)
    transformers.AutoTokenizer.from_pretrained(model).save_pretrained(teacher)
    settings = {"model.name": model, "model.pretrained": False, "output_dir": tmp_path / "run"}
    for row, loss, message in [
        (PAIRS[0] | {"prompt": "<image>"}, {"name": "orpo"}, "which it cannot do with images"),
        (chat("<image>", "b"), {"teacher": teacher}, "does not take them as the student does"),
    ]:
        with pytest.raises(jengine.ConfigError, match=message):
            jengine.train(settings | {"data.train": write_rows(tmp_path / "rows.jsonl", [row | shown]), "loss": loss})


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        ({"label": False}, False),
        ({"Label": "TRUE"}, True),
        ({"label": 0}, False),
        ({"kto_tag": "1", "label": None}, True),
        ({"label": 2}, "label: expected true, false, 1 or 0, got 2"),
        ({"label": "good"}, "label: expected true, false, 1 or 0, got 'good'"),
        ({"label": True, "kto_tag": False}, "'label' and 'kto_tag' disagree"),
    ],
    ids=str,
)
def test_a_label_is_read_in_its_usual_forms(files, tmp_path, capsys, label, expected):
    rows = write_rows(tmp_path / "rows.jsonl", [chat("a", "b") | label])
    status = main(["inspect", "model.name=base", f"data.train={rows}", "loss.name=kto", "--json"])
    out, err = capsys.readouterr()
    if isinstance(expected, bool):
        assert json.loads(out)["kto_tag"] is expected and "passed over" not in err
    else:
        assert status == 2 and expected in err


def test_inspect_shows_and_counts_the_labels_and_a_labelled_rows_weight_is_not_read(files, tmp_path, capsys):
    rows = write_rows(tmp_path / "rows.jsonl", [row | {"weight": 20} for row in LABELLED[:3]])
    words = ["inspect", "model.name=base", f"data.train={rows}", "loss.name=kto"]
    assert main(words) == 0
    out, err = capsys.readouterr()
    assert "line 1, desirable: " in out and "line 2, undesirable: " in out and "\n2 desirable, 1 undesirable\n" in out
    assert re.search("passed over.*weight", err)
    assert main([*words, "--json"]) == 0
    assert {x for line in capsys.readouterr().out.splitlines() for x in json.loads(line)["weights"]} == {0, 1}
