"""What the engine knows of a model: its parts, and a record for each further concern."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from jengine.batching.batch import Batch, Tokens
from jengine.batching.media import MediaFormat
from jengine.batching.samples import Accepted, LayerInputs
from jengine.batching.statistics import Statistic
from jengine.kernels.attention import Attention
from jengine.model.checkpoint_map import CheckpointMap
from jengine.model.context import AttentionSpec, RecurrenceSpec
from jengine.model.info import BatchForwardInfo, DataBatchInfo, statistic_values, token_totals
from jengine.model.parts import Part
from jengine.model.tensors import Role, Tensors, TensorSpec


@dataclasses.dataclass(frozen=True)
class Sizes:
    """What the choice of kernels and the estimates of memory and speed go by."""

    vocab_size: int = 0
    width: int = 0  # Of the final hidden states.
    attention: Sequence[AttentionSpec] = ()  # One for each attention in the layers.
    experts_per_token: int = 0  # In each layer that has experts.
    # Forward and backward, given how many keys a token attends to on average where no window limits it.
    flops_per_token: Callable[[float], float] = lambda _: 0.0
    recurrences: Sequence[RecurrenceSpec] = ()  # One for each recurrence in the layers.
    routed_width: int = 0  # Of the rows that go to the experts; 0 for that of the hidden states.


@dataclasses.dataclass(frozen=True)
class Traits:
    """What the layers take and do, besides turning hidden states into hidden states."""

    layer_inputs: LayerInputs = dataclasses.field(default_factory=dict)
    auxiliary_gradient: bool = True  # False where the layers' auxiliary losses are all switched off.
    attends_only: bool = False  # Whether tokens meet only through the Context, so that sampling can cache.
    # Auxiliary losses by name, each with its coefficient. It is the cross-entropy of the head's logits against the next
    # token's target, for the normalised hidden states that are carried under that name. Each has one of the last
    # layers to itself, which sampling leaves out.
    lookahead: Mapping[str, float] = dataclasses.field(default_factory=dict)
    switch_length: int | None = None  # A longer Datum is computed differently, from its first token on.


@dataclasses.dataclass(frozen=True)
class Vision:
    """How images become tokens.

    A batch with images first runs the `encoder`. Each `part(features, patches)` gives the next Features, from
    None to those with a row for each token that the images become.
    """

    encoder: Sequence[Part] = ()
    media: MediaFormat | None = None
    encoder_flops: Callable[[Any], float] = lambda _: 0.0  # Of the forward pass, given the DataBatchInfo.
    processor: Callable[..., Any] | None = None  # Opens what turns a chat's images into model inputs.


@dataclasses.dataclass(frozen=True)
class Upkeep:
    """How the tensors change that the optimizer does not train, such as a router's bias and FP8's scales."""

    # Optax transformations that follow the optimizer. They see every tensor, and three keywords: the step's
    # `statistics`, the `maxima` of the observed tensors, and the names that are `trainable`.
    # A link that takes any of these must accept other keywords too.
    links: Mapping[str, optax.GradientTransformation] = dataclasses.field(default_factory=dict)
    # The derived tensors' first values, given the mesh, the compute type and a reader of the other tensors.
    derive: Callable[[Mesh, jnp.dtype, Callable[[str], jax.Array]], Mapping[str, np.ndarray]] = lambda *_: {}
    # How a tensor's compute copy is made from the masters, where a plain cast will not do.
    casts: Mapping[str, Callable[[Tensors], jax.Array]] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Reporting:
    """What the user is told about a batch, and at start-up."""

    pre_batch_info: Callable[[Batch], DataBatchInfo] = token_totals
    post_batch_info: Callable[[dict[str, Statistic]], BatchForwardInfo] = statistic_values
    warnings: Sequence[str] = ()
    # Each logs what runs on this device, in this compute type and with this attention kernel.
    logs: Sequence[Callable[[Any, jnp.dtype, Attention], None]] = ()


class TrainedRows(NamedTuple):
    """The rows of a table that train under LoRA."""

    tensor: str  # What is added to them, as [ids, width].
    ids: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Tuning:
    """What `load_model` adds to a family's architecture."""

    adapters: Mapping[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)  # The names of A and B.
    trained_rows: Mapping[str, TrainedRows] = dataclasses.field(default_factory=dict)  # By the table's name.
    heads: Mapping[str, Part] = dataclasses.field(default_factory=dict)  # The user's own.
    unrounded: "Architecture | None" = None  # Under FP8, the same model without it.


@dataclasses.dataclass(frozen=True, eq=False, init=False)
class Architecture:
    """A model that can be cut between any two layers. `apply.py` shows how its parts are called.

    A field of a record can also be set and read under its own name, as in
    `dataclasses.replace(architecture, links=...)`.
    """

    embed: Part
    layers: Sequence[Part]
    head: Part
    positional: Callable[[Tokens], Any]  # Runs once a micro-batch, and gives `context.positional`.
    sizes: Sizes = Sizes()
    traits: Traits = Traits()
    checkpoint: CheckpointMap = CheckpointMap()  # noqa: RUF009
    vision: Vision = Vision()
    upkeep: Upkeep = Upkeep()
    reporting: Reporting = Reporting()
    tuning: Tuning = Tuning()

    def __init__(
        self, embed: Part, layers: Sequence[Part], head: Part, positional: Callable[[Tokens], Any], **fields: Any
    ) -> None:
        records = {name: fields.pop(name, getattr(Architecture, name)) for name in set(_RECORD_OF.values())}
        if fields.keys() & {"attention_heads", "attention_width"}:
            # The released way to give the same attention to every layer.
            known = next(iter(records["sizes"].attention), AttentionSpec(1, 1, 1))
            heads, kv_heads = fields.pop("attention_heads", (known.heads, known.kv_heads))
            head_dim = fields.pop("attention_width", known.head_dim)
            fields["attention"] = [AttentionSpec(heads, kv_heads, head_dim)] * len(layers)
        if "experts_a_token" in fields:  # The released name.
            fields["experts_per_token"] = fields.pop("experts_a_token")
        for name, value in fields.items():
            if name not in _RECORD_OF:
                raise TypeError(f"Architecture has no field {name!r}")
            records[_RECORD_OF[name]] = dataclasses.replace(records[_RECORD_OF[name]], **{name: value})
        vars(self).update(records, embed=embed, layers=layers, head=head, positional=positional)

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name in _RELEASED_SIZES:
                return _RELEASED_SIZES[name](self.sizes)
            if name not in _RECORD_OF:
                raise AttributeError(f"Architecture has no field {name!r}")
            return getattr(getattr(self, _RECORD_OF[name]), name)

    def replace(self, **fields: Any) -> "Architecture":
        """A copy with these fields, or fields of its records."""
        return dataclasses.replace(self, **fields)

    def map_parts(self, change: Callable[[Part], Part]) -> "Architecture":
        return self.replace(
            encoder=[change(part) for part in self.vision.encoder],
            embed=change(self.embed),
            layers=[change(part) for part in self.layers],
            head=change(self.head),
            heads={name: change(part) for name, part in self.tuning.heads.items()},
        )

    @functools.cached_property
    def tensors(self) -> dict[str, TensorSpec]:
        """Every tensor, by the model's name for it."""
        specs: dict[str, TensorSpec] = {}
        for part in (*self.vision.encoder, self.embed, *self.layers, self.head, *self.tuning.heads.values()):
            for path, spec in part.blueprint.tensors:
                name = part.names[path]
                specs[name] = specs[name].shared_with(spec, name) if name in specs else spec
        return specs

    def with_role(self, *roles: Role) -> list[str]:
        return [name for name, spec in self.tensors.items() if spec.role in roles]

    @property
    def trainable(self) -> list[str]:
        return self.with_role(Role.TRAINED)

    @functools.cached_property
    def derived(self) -> frozenset[str]:
        return frozenset(self.with_role(Role.DERIVED, Role.OBSERVED))

    @functools.cached_property
    def adapter_tensors(self) -> frozenset[str]:
        rows = (own.tensor for own in self.tuning.trained_rows.values())
        return frozenset(name for pair in self.tuning.adapters.values() for name in pair).union(rows)

    @functools.cached_property
    def head_tensors(self) -> frozenset[str]:
        """Of the user's own heads."""
        return frozenset(name for part in self.tuning.heads.values() for name in part.names.values())

    @property
    def sampled_layers(self) -> Sequence[Part]:
        """Those that the model's own logits depend on."""
        return self.layers[: len(self.layers) - len(self.traits.lookahead)]

    @functools.cached_property
    def expert_counts(self) -> list[int]:
        """How many experts its layers have; empty for a dense model."""
        return sorted({spec.shape[0] for spec in self.tensors.values() if spec.by_expert})

    @property
    def accepted(self) -> Accepted:
        """What a Datum's model inputs are checked against."""
        return Accepted(self.sizes.vocab_size, self.traits.layer_inputs, self.vision.media)

    def flops(self, totals: DataBatchInfo) -> float:
        """Of the forward and backward passes over the data with these totals, without recomputation.

        Causal attention counts as half, and windows as if every Datum had the mean length of a token's Datum. Layers
        that are all frozen count as 2/3, and a frozen encoder as 1/3.
        """

        def trains(parts: Sequence[Part]) -> bool:
            names = (name for part in parts for name in part.names.values())
            return any(self.tensors[name].trainable and name not in self.adapter_tensors for name in names)

        tokens, per_token = float(totals.step_consumed_tokens), self.sizes.flops_per_token(0)
        keys = float(totals.squared_datum_lengths) / 2 / max(tokens, 1)
        weights = tokens * per_token * (1 if trains(self.layers) else 2 / 3)
        attention = tokens * (self.sizes.flops_per_token(keys) - per_token)
        encoder = self.vision.encoder_flops(totals) * (3 if trains(self.vision.encoder) else 1)
        return weights + attention + encoder


_RELEASED_SIZES: dict[str, Callable[[Sizes], Any]] = {
    "attention_heads": lambda sizes: (sizes.attention[0].heads, sizes.attention[0].kv_heads),
    "attention_width": lambda sizes: sizes.attention[0].head_dim,
    "experts_a_token": lambda sizes: sizes.experts_per_token,
}
# For each field of a record, the record's name in an Architecture.
_RECORD_OF = {
    field.name: record.name
    for record in dataclasses.fields(Architecture)
    if dataclasses.is_dataclass(record.default)
    for field in dataclasses.fields(record.default)
}
