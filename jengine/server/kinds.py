"""The kinds of weights that clients train, each with its Engine, over one copy of the base."""

import dataclasses
import math
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax.sharding import Mesh

from jengine.engine.engine import Engine
from jengine.errors import ConfigError
from jengine.model import Architecture, Model
from jengine.parallel.group import Group
from jengine.parallel.layout import check_layout
from jengine.recipes.open_model import open_model
from jengine.server.config import ServerConfig
from jengine.step import platform
from jengine.transforms.tables import tables_of

MAX_KINDS = 16  # Each keeps its compiled programs.
CLIENTS_SHARE = 0.2  # Of a device's memory that the base leaves free. The first client may take more.
_MLP_AXES = {"mlp", "gate_up", "gate_up_pairs", "expert"}


class Kind(NamedTuple):
    """Tinker's LoraConfig, less its seed. Rank 0 trains all weights."""

    rank: int
    alpha: float = 0.0
    attention: bool = True
    mlp: bool = True
    head: bool = True


def _adamw(learning_rate: Any, beta1: Any, beta2: Any, eps: Any, weight_decay: Any) -> optax.GradientTransformation:
    return optax.adamw(learning_rate, beta1, beta2, eps, weight_decay=weight_decay)


# Every step replaces these numbers. Checkpoints hold this optimizer's state, so its structure must not change.
ADAMW = optax.inject_hyperparams(_adamw)(learning_rate=1e-4, beta1=0.9, beta2=0.95, eps=1e-12, weight_decay=0.0)


class Engines:
    """Every process makes the same calls."""

    def __init__(self, config: ServerConfig, mesh: Mesh) -> None:
        self._config, self._mesh, self._group = config, mesh, Group.of(mesh)
        # A new adapter changes nothing, so the smallest one serves as the base itself.
        section = config.model.model_copy(update={"lora": config.lora.model_copy(update={"rank": 1}), "freeze": []})
        check_layout(open_model(section, pretrained=False).architecture, mesh.shape, config.train.pipeline_chunks)
        if config.model.freeze:  # It is for rank 0, and a mistake in it should show at once.
            open_model(config.model.model_copy(update={"lora": None}), pretrained=False)
        self.model = open_model(section, pretrained=section.pretrained)
        self.base_engine = self._engine(self.model, None)
        self.base_state = self.base_engine.init()
        self.base = self.base_engine.base(self.base_state)
        self.free: float = self._group.gather(lambda: platform.free_memory(mesh), min)  # Infinite on a CPU.
        self._engines: dict[Kind, Engine] = {}  # The least recently used is first.

    def of(self, kind: Kind, in_use: Collection[Kind]) -> Engine:
        if kind not in self._engines:
            idle = [x for x in self._engines if x not in in_use]
            if len(self._engines) >= MAX_KINDS and not idle:
                raise ConfigError(
                    f"adapters of {MAX_KINDS} different ranks or targets are in use, which is the limit; "
                    "choose one of those, or close a client"
                )
            engine = self._engine(self._group.together(lambda: self._open(kind)), ADAMW, self._reserved_bytes(kind))
            if len(self._engines) >= MAX_KINDS:
                del self._engines[idle[0]]
            self._engines[kind] = engine
        self._engines[kind] = self._engines.pop(kind)
        return self._engines[kind]

    def _engine(self, model: Model, optimizer: optax.GradientTransformation | None, reserved_bytes: int = 0) -> Engine:
        settings = self._config.train.model_dump()
        settings.update(auxiliary_losses=self._config.serve.auxiliary_losses, reserved_bytes=reserved_bytes)
        return Engine(model, optimizer, mesh=self._mesh, **settings)

    def _reserved_bytes(self, kind: Kind) -> int:
        """What a client's micro-batch must leave to sampling, to the other clients and, under rank 0, to the base."""
        if math.isinf(self.free):
            return 0
        base = 0 if kind.rank else size_of([x.addressable_data(0) for x in self.base.compute.values()])
        return int((self._config.serve.sampling_memory + CLIENTS_SHARE) * self.free) + base

    def _open(self, kind: Kind) -> Model:
        """From the base's own folder, so that the Hub is not asked again."""
        base, lora = self.model, None
        if kind.rank:
            chosen = {"rank": kind.rank, "alpha": kind.alpha, **_targets(base.architecture, kind)}
            lora = self._config.lora.model_copy(update=chosen)
        elif base.quantize is not None:
            raise ConfigError(f"rank 0 trains all weights, and this server holds them as {base.quantize}; use LoRA")
        freeze = [] if kind.rank else self._config.model.freeze
        changes = {"name": str(base.folder), "revision": None, "lora": lora, "freeze": freeze}
        section = self._config.model.model_copy(update=changes)
        model = open_model(section, pretrained=section.pretrained)
        return dataclasses.replace(model, name=base.name, commit=base.commit, local=base.local)


def trained_weights(engine: Engine) -> int:
    architecture = engine.model.architecture
    return sum(math.prod(architecture.tensors[name].shape) for name in architecture.trainable)


def size_of(tree: Any) -> int:
    return sum(x.size * np.dtype(x.dtype).itemsize for x in jax.tree.leaves(tree))


def _targets(base: Architecture, kind: Kind) -> dict[str, Any]:
    """`base` has LoRA's default targets. Those that are not in an MLP count as attention, as a recurrence's do."""
    linears = [name for name in base.tuning.adapters if (kind.mlp if _in_mlp(base, name) else kind.attention)]
    heads = [name for name, table in tables_of(base).items() if table.part == "head" and kind.head]
    experts = kind.mlp and bool(base.expert_counts)
    if not (linears or heads or experts):
        raise ConfigError("lora_config: train_attn, train_mlp and train_unembed leave nothing of this model to train")
    return {"targets": [name.removesuffix(".weight") for name in (*linears, *heads)], "experts": experts}


def _in_mlp(architecture: Architecture, name: str) -> bool:
    """By the axes of the tensors in the linear's parent module, since families name their MLPs in many ways."""
    parent = f"{name.rsplit('.', 2)[0]}."
    axes = {axis for other, spec in architecture.tensors.items() if other.startswith(parent) for axis in spec.axes}
    return bool(axes & _MLP_AXES) and "heads" not in axes
