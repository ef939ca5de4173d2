"""Hold some matrices of LoRA's base quantised. The modules do not change: they are given widened weights."""

import functools
import logging
import math
from collections.abc import Mapping
from typing import Any

from jengine.errors import ConfigError
from jengine.kernels.codes import WORD, Form
from jengine.model import Architecture, Blueprint, Part, Role, TensorSpec

logger = logging.getLogger(__name__)
CHOICES = ("nf4", "int8", "stored")
_NF4_BLOCK = 64


def quantisable(architecture: Architecture) -> dict[str, TensorSpec]:
    """The frozen linears and experts that only the layers use. Routers and tables are not linears."""
    others = (*architecture.vision.encoder, architecture.embed, architecture.head)
    outside = {name for part in others for name in part.names.values()}
    return {
        name: spec
        for name, spec in architecture.tensors.items()
        if name not in outside and spec.role is Role.BASE and spec.matrix and "adapter" in spec.accepts
    }


def usually_quantised(architecture: Architecture) -> dict[str, TensorSpec]:
    """Without those that LoRA leaves out by default, and without gates of one row, which act as routers."""
    specs = quantisable(architecture).items()
    return {name: spec for name, spec in specs if "if named" not in spec.accepts and spec.shape[-2] > 1}


def own_forms(architecture: Architecture, quantize: str) -> dict[str, Form]:
    """For "nf4" and "int8", whose scales are those of bitsandbytes: one for 64 values, and one for a row."""

    def form(width: int) -> Form:
        if quantize == "int8":
            return Form("int8", width)
        return Form("nf4", _NF4_BLOCK, joined=_NF4_BLOCK // math.gcd(_NF4_BLOCK, width))

    return {name: form(spec.shape[-1]) for name, spec in usually_quantised(architecture).items()}


def with_forms(architecture: Architecture, forms: Mapping[str, Form]) -> Architecture:
    """It comes after anything that adapts tensors."""
    if not forms:
        raise ConfigError("quantize: no linear or expert of this model's layers can be held in that form")

    @functools.cache
    def held(blueprint: Blueprint, own: tuple[tuple[str, Form], ...]) -> Blueprint:
        specs = dict(blueprint.tensors)
        return blueprint.with_specs({path: specs[path]._replace(form=form) for path, form in own})

    def quantised(part: Part) -> Part:
        own = tuple((path, forms[name]) for path, name in part.names.items() if name in forms)
        return Part(held(part.blueprint, own), part.names) if own else part

    result = architecture.map_parts(quantised)
    base = [result.tensors[name] for name in result.with_role(Role.BASE)]
    return result.replace(logs=[*result.reporting.logs, functools.partial(_log_sizes, base)])


def _log_sizes(base: list[TensorSpec], _device: Any, dtype: Any, *_: Any) -> None:
    quantised = [spec for spec in base if spec.form is not None]
    weights = sum(math.prod(spec.shape) for spec in quantised)
    size = WORD.itemsize * sum(math.prod(spec.held.shape) for spec in quantised)
    logger.info(
        "%.0f%% of the base is held as %s, in %.2f bits a weight with the scales (%.2f GiB), and the rest in %s",
        100 * weights / sum(math.prod(spec.shape) for spec in base),
        " and ".join(sorted({spec.form.values for spec in base if spec.form is not None})),
        *(8 * size / weights, size / 2**30, dtype),
    )
