"""Stand-ins for the Hopper norm and MLP, in plain JAX, so that a CPU can play a card with a faulty kernel.

As a script it is one of two processes, of which the second has the faulty card.
"""

import logging
import pickle
import sys
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import jengine
from jengine.kernels import hopper
from jengine.step import platform
from support import random_datums

SIZES = {"num_hidden_layers": 1, "initializer_range": 0.02}
DATUMS = random_datums(0, [30, 7])
# What each fault does to the results of the MLP's forward and backward kernels.
FAULTS = {
    "none": {},
    "forward": {"forward": lambda gate, up, hidden: (gate, up, hidden.at[-1].set(0))},
    "backward": {"backward": lambda d_gate, d_up, hidden: (d_gate, 1.1 * d_up, hidden)},
    "nan": {"backward": lambda d_gate, d_up, hidden: (d_gate.at[3, 5].set(jnp.nan), d_up, hidden)},
    "trace": {"forward": lambda *_: 1 / 0},
    "compile": {"backward": lambda *results: jax.ffi.ffi_call("no_such_kernel", results)(*results)},
}


def plant(monkeypatch, fault="none"):
    """Returns a list that gains a kernel's name and its tokens whenever it is traced."""
    traced = []

    def hidden_of(gate, up):
        return jax.nn.silu(gate.astype(jnp.float32)) * up

    def mlp_results(direction, *results):
        traced.append(("mlp", len(results[0])))
        return FAULTS[fault].get(direction, lambda *x: x)(*(x.astype(jnp.bfloat16) for x in results))

    def mlp_forward(terms, _):
        [(x, gate_weight, up_weight)] = terms
        gate, up = x @ gate_weight.T, x @ up_weight.T
        return mlp_results("forward", gate, up, hidden_of(gate, up))

    def mlp_backward(terms, gate, up, _):
        [(dy, down_weight)] = terms
        hidden, pull_back = jax.vjp(hidden_of, gate, up)
        return mlp_results("backward", *pull_back(dy.astype(jnp.float32) @ down_weight), hidden)

    def norm(x, weight, _, eps, offset):
        traced.append(("norm", len(x)))
        wide, weight = x.astype(jnp.float32), offset + weight.astype(jnp.float32)
        return (wide * jax.lax.rsqrt(jnp.mean(wide**2, 1, keepdims=True) + eps) * weight[None]).astype(x.dtype)

    def norm_backward(x, weight, _, eps, offset, dy, *addends):
        dx, d_weight = jax.vjp(lambda x, w: norm(x, w, None, eps, offset), x, weight.astype(jnp.float32))[1](dy)
        return sum(addends, dx), d_weight

    modules = {
        "mlp": types.SimpleNamespace(
            takes=lambda tokens, *_: tokens % 256 == 0, forward=mlp_forward, backward=mlp_backward
        ),
        "norm": types.SimpleNamespace(takes=lambda _, rotated: not rotated, forward=norm, backward=norm_backward),
    }
    monkeypatch.setattr(hopper, "load", modules.get)
    monkeypatch.setattr(hopper, "serves", lambda dtype, device=None: dtype == jnp.bfloat16)
    monkeypatch.setattr(platform, "local_card", lambda mesh: mesh.local_devices[0])
    return traced


def main(model_folder, folder):
    logging.basicConfig()
    jengine.initialize_distributed()
    own = jax.process_index()
    traced = plant(pytest.MonkeyPatch(), ("none", "backward")[own])
    model = jengine.load_model(model_folder, pretrained=False, dtype="bfloat16", **SIZES)
    engine = jengine.Engine(model)
    traced.clear()
    gradients = engine.gradients(engine.forward_backward(engine.init(), [DATUMS[own]])[0])
    (folder / f"{own}.pickle").write_bytes(pickle.dumps(({name for name, _ in traced}, gradients)))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
