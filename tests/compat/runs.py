"""The runs in `released/files`, whose paths are relative to that folder. Each was stopped after step 2 of 5."""

import json
from pathlib import Path

STOPPED_AFTER = 2
# At this rate, and with Adam's usual eps, rounding errors in the smallest gradients would steer the run.
_SHARED = {"train.steps": 5, "train.batch_size": 2, "optimizer.learning_rate": 0.02, "optimizer.eps": 1e-3}
_OWN = {
    "plain": {
        "model.name": "dense",
        "data.train": [{"path": "chats.jsonl", "weight": 2}, {"path": "sums.csv", "weight": 1}],
        "data.eval": "sums.csv",
        "train.seed": 3,
        "optimizer.warmup_steps": 2,
        "optimizer.weight_decay": 0.1,
        "optimizer.learning_rate_scales": {"mlp": 0.5},
        "checkpoint.keep_best": True,
    },
    "lora_dpo": {
        "model.name": "dense",
        "model.lora": {"rank": 2, "alpha": 4, "targets": ["q_proj", "down_proj"]},
        "data.train": "pairs.jsonl",
        "train.dpo_beta": 0.5,
        "optimizer.decay": "linear",
    },
    "moe_fp8": {
        "model.name": "moe",
        "model.fp8": "delayed",
        "model.overrides": {"router_balance_loss_coef": 0.01, "router_z_loss_coef": 0.001},
        "data.train": "chats.jsonl",
        "optimizer.name": "muon",
    },
}
CONFIGS = {name: _SHARED | own | {"checkpoint.every": 2, "output_dir": name} for name, own in _OWN.items()}


class Steps:
    """A hook with state: the steps that it has seen."""

    def __init__(self):
        self.seen = []

    def __call__(self, info):
        self.seen.append(info.step)

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


def metrics(name):
    return [json.loads(line) for line in Path(name, "metrics.jsonl").read_text().splitlines()]
