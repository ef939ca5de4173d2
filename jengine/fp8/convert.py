"""Turn an architecture's linears to FP8."""

import functools
import logging
from collections.abc import Iterable
from typing import Any

from jengine.errors import ConfigError
from jengine.fp8.calibrate import first_state
from jengine.fp8.layer import ScaledLayer
from jengine.fp8.scales import Names, advance_scales, cast_weight
from jengine.kernels import fp8, fp8_grouped
from jengine.kernels.fp8 import Recipe
from jengine.model import Architecture, Blueprint, Part, Role, TensorSpec

logger = logging.getLogger(__name__)
RECIPES = ("delayed", "current")
_SPLIT = "fp8=current: each micro-batch and shard has scales of its own, so results depend on how Datums are split"
_EMULATED_EXPERTS = (
    "fp8_experts is emulated: it rounds alike, and is slower than without it. "
    "Its kernel needs a Hopper card, bfloat16, and widths that are multiples of 128"
)


def with_fp8(plain: Architecture, recipe: Recipe, start_token: Any, *, experts: bool = False) -> Architecture:
    """It comes after anything that freezes or adapts tensors. With `experts`, routed experts are turned too."""
    if experts and not any(map(_routed, plain.tensors.values())):
        raise ConfigError("fp8_experts: this model has no routed experts that can run in FP8; leave it out")
    outside = {name for part in (*plain.vision.encoder, plain.embed, plain.head) for name in part.names.values()}
    eligible = {name for name, spec in plain.tensors.items() if _eligible(spec, experts)} - outside
    convert = functools.cache(functools.partial(_convert, recipe))
    layers = list(plain.layers)
    scaled = {}
    for number, part in enumerate(plain.layers):
        if paths := tuple(path for path, _ in part.blueprint.tensors if part.names[path] in eligible):
            own = {path: f"fp8.{number}.{path}" for path in (("scales", "history") if recipe.delayed else ("scales",))}
            inner = {f"layer.{path}": name for path, name in part.names.items()}
            layers[number] = Part(convert(part.blueprint, paths), inner | own)
            scaled[number] = Names(own["scales"], own.get("history"), {path: part.names[path] for path in paths})
    if not scaled:
        raise ConfigError(f"fp8: no linear of this model's layers has sides that are multiples of {fp8.MULTIPLE}")
    casts = {
        name: functools.partial(cast_weight, names.scales, row, name)
        for names in scaled.values()
        for row, name in enumerate(names.weights.values())
        if plain.tensors[name].role is not Role.BASE
    }
    return plain.replace(
        layers=layers,
        unrounded=plain,
        links={**plain.upkeep.links, "fp8": advance_scales(list(scaled.values()))},
        casts={**plain.upkeep.casts, **casts},
        derive=functools.partial(first_state, plain, scaled, start_token),
        warnings=plain.reporting.warnings if recipe.delayed else [*plain.reporting.warnings, _SPLIT],
        logs=[*plain.reporting.logs, functools.partial(_log_choices, plain, recipe, experts)],
    )


def _routed(spec: TensorSpec) -> bool:
    return "scaling" in spec.accepts and spec.by_expert and len(spec.shape) == 3


def _eligible(spec: TensorSpec, experts: bool) -> bool:
    if _routed(spec):
        return experts
    return "scaling" in spec.accepts and spec.dtype is None and all(side % fp8.MULTIPLE == 0 for side in spec.shape)


def _convert(recipe: Recipe, blueprint: Blueprint, paths: tuple[str, ...]) -> Blueprint:
    specs = dict(blueprint.tensors)
    base = frozenset(path for path in paths if specs[path].role is Role.BASE)
    specs |= {path: specs[path]._replace(dtype=fp8.E4M3) for path in paths if path not in base}
    grown = Blueprint.of(ScaledLayer(blueprint.unbound(), recipe, paths, base))
    return grown.with_specs({f"layer.{path}": spec for path, spec in specs.items()})


def _log_choices(plain: Architecture, recipe: Recipe, experts: bool, device: Any, dtype: Any, *_: Any) -> None:
    def listed(paths: Iterable[str]) -> list[str]:
        return list(dict.fromkeys(path.removesuffix(".weight") for path in paths))

    tensors = [item for layer in plain.layers for item in layer.blueprint.tensors if item[1].matrix]
    narrow = listed(path for path, spec in tensors if _eligible(spec, experts))
    wide = listed(path for path, spec in tensors if not _eligible(spec, experts) and "_adapter." not in path)
    if plain.tuning.adapters:
        wide.append("the adapters")
    if plain.vision.encoder:
        wide.append("the encoder")
    wide += ["the embedding", "the head"]
    scaling = "delayed" if recipe.delayed else "current"
    logger.info("in FP8, with %s scaling: %s. Not in FP8: %s", scaling, ", ".join(narrow), ", ".join(wide))
    if not fp8.has_hardware(device):
        logger.warning("FP8 is emulated, as %s has no FP8 hardware: it rounds alike, and is slower", device.device_kind)
    elif experts and not all(fp8_grouped.has_kernel(x.shape[1:], dtype, device) for _, x in tensors if _routed(x)):
        logger.warning(_EMULATED_EXPERTS)
