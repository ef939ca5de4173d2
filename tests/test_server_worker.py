"""The server's Worker in this process: what each kind of client trains, its room, and its settings."""

import pytest
from safetensors.numpy import load_file

from jengine import ConfigError, Lora, load_model
from jengine.cli.main import main
from jengine.server import kinds
from jengine.server.config import server_config
from jengine.server.kinds import Kind
from jengine.server.worker import Worker
from jengine.step import platform
from resharding import write_model
from support import DEEPSEEK, TINY, make_mesh, write_config

LATENT = {"q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"}
MLP = {"gate_proj", "up_proj", "down_proj"}


def worker_of(folder, *settings):
    return Worker(server_config(str(folder), settings), make_mesh())


@pytest.mark.parametrize(
    ("config", "attention", "mlp"),
    [
        (DEEPSEEK | {"model_type": "deepseek_v3"}, LATENT, MLP),
        ({"model_type": "phi3", "pad_token_id": 2}, {"qkv_proj", "o_proj"}, {"gate_up_proj", "down_proj"}),
    ],
)
def test_tinkers_three_switches_choose_their_linears(tmp_path, config, attention, mlp):
    base = load_model(write_config(tmp_path, TINY | config), pretrained=False, lora=Lora(1)).architecture
    for switches, expected in [((1, 0, 0), attention), ((0, 1, 0), mlp), ((0, 0, 1), {"lm_head"})]:
        chosen = kinds._targets(base, Kind(2, 32, *map(bool, switches)))
        assert {name.rpartition(".")[2] for name in chosen["targets"]} == expected
        assert chosen["experts"] == (bool(switches[1]) and "n_routed_experts" in config)


def test_a_client_without_room_is_refused_and_freed_room_is_used_again(tmp_path, monkeypatch):
    folder = write_model(tmp_path, TINY | {"num_hidden_layers": 1})
    # A head's adapter of rank 64 has 64 x (263 + 32) weights. Each takes 16 bytes, and 4 in each of three copies.
    monkeypatch.setattr(platform, "free_memory", lambda _: 2.5 * 64 * 295 * 28 / kinds.CLIENTS_SHARE)
    worker = worker_of(folder, "serve.snapshots=2")

    def create(name):
        worker.create(name, list(Kind(64, 32, attention=False, mlp=False)), 0, None, False)

    create("a")
    create("b")
    with pytest.raises(ConfigError, match="no room for another client"):
        create("c")
    worker.retain(["b"], [])
    create("c")


def test_the_adapter_of_experts_that_are_stored_fused_is_exported(tmp_path):
    config = TINY | {"model_type": "granitemoe", "num_local_experts": 4, "num_hidden_layers": 1}
    worker = worker_of(write_model(tmp_path / "base", config))
    worker.create("a", list(Kind(2, 32)), 0, None, False)
    worker.save("a", str(tmp_path / "saved"), True).read()
    assert main(["export", str(tmp_path / "saved"), str(tmp_path / "merged")]) == 0
    base, merged = (load_file(tmp_path / name / "model.safetensors") for name in ("base", "merged"))
    assert all((merged[name] == x).all() for name, x in base.items())  # A new adapter changes nothing.


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.lora.rank=8", "each client chooses this"),
        ("model.adapter=folder", "export it merged"),
        ("model.fp8_experts=true", "model.fp8_experts: the server's adapters share one frozen base"),
        ("serve.max_lenght=9", "did you mean 'serve.max_length'"),
        ("train.steps=9", "unknown key 'train.steps'; (?!did you mean 'train.steps')"),
        ("serve.sampling_memory=1", "serve.sampling_memory: Input should be less than 1"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(setting, message):
    with pytest.raises(ConfigError, match=message):
        server_config("model", [setting])


def test_a_key_that_the_sdk_would_refuse_is_refused_at_the_start(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("JENGINE_API_KEY", "secret")
    assert main(["serve", str(tmp_path), "--port", "0", "--state-dir", str(tmp_path)]) == 2
    assert "begins with tml-" in capsys.readouterr().err
