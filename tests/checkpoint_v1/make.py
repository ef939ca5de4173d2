"""How `saved/` and `expected.safetensors` were made, by the jengine that released format version 1.

They must open for ever: never make them again. A new format version gets a folder of its own.
"""

import dataclasses
import json
import tempfile
from pathlib import Path

import jax
import numpy as np
from safetensors.numpy import save_file

import jengine
from jengine.recipes.config.schema import OptimizerConfig
from jengine.recipes.optimizer import make_optimizer

HERE = Path(__file__).parent
CONFIG = {"model_type": "llama", "vocab_size": 8, "hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1}
CONFIG |= {"num_attention_heads": 1, "tie_word_embeddings": True, "initializer_range": 0.5}
DATUMS = [jengine.Datum.from_tokens([1, 5, 2, 7]), jengine.Datum.from_tokens([3, 3, 6])]


def build_engine(folder, devices):
    """With the optimizer of `jengine train`, whose state's names are part of the format."""
    model = dataclasses.replace(jengine.load_model(folder, pretrained=False), name="tiny")
    optimizer = make_optimizer(OptimizerConfig(learning_rate=0.1, eps=1e-3), 4, model.architecture)
    return jengine.Engine(model, optimizer, mesh=jengine.make_mesh(devices=devices))


def finish(engine, state):
    return engine.optim_step(engine.forward_backward(state, DATUMS[1:])[0])[0]


def main():
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(CONFIG))
        engine = build_engine(folder, jax.devices())
    state, _ = engine.forward_backward(finish(engine, engine.init()), DATUMS[:1])
    user_state = {"seen": (1, 2), "key": jax.random.key(7), "sums": np.float32([0.5, 2])}
    jengine.save_checkpoint(HERE / "saved", engine, state, user_state=user_state)
    expected = {f"saved/{name}": x for name, x in engine.weights(state).items()}
    expected |= {f"next/{name}": x for name, x in engine.weights(finish(engine, state)).items()}
    save_file(expected, HERE / "expected.safetensors")


if __name__ == "__main__":
    main()
