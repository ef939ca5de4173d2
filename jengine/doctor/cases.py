"""The cases, most valuable first. This module imports no JAX, so that the doctor works where JAX does not."""

from collections.abc import Mapping
from typing import Any, NamedTuple

# What a case found besides passing, such as its largest difference or a bandwidth.
Figures = dict[str, Any]


class Case(NamedTuple):
    """`module.check(name)` gives Figures, or raises. An AssertionError's text is shown as it is."""

    name: str
    module: str
    needs: str | None = None  # A key of `machine.lacks`.
    alone: bool = False  # It is timed, so nothing runs beside it.
    variables: Mapping[str, str] = {}


_WITHOUT_HOPPER = {"JENGINE_HOPPER_KERNELS": "0"}
_COLLECTIVES = ("all-gather", "reduce-scatter", "all-reduce", "collective-permute", "all-to-all")
_EXCHANGES = ("padded-all-to-all", "ragged-all-to-all")
CASES = {
    case.name: case
    for case in (
        Case("card", "machine", "driver"),
        Case("dense", "features"),
        Case("hopper-attention", "kernels", "hopper"),
        Case("hopper-mlp", "kernels", "hopper"),
        Case("hopper-norm", "kernels", "hopper"),
        Case("hopper-rotated-norm", "kernels", "hopper"),
        Case("moe", "features"),
        Case("hopper-grouped", "kernels", "hopper"),
        Case("hopper-rows", "kernels", "hopper"),
        Case("hopper-short-blocks", "kernels", "hopper"),
        Case("hybrid", "features"),
        Case("jla-delta-rule", "kernels", "deltanet"),
        Case("resume", "features"),
        Case("lora", "features"),
        Case("hopper-lora-mlp", "kernels", "hopper"),
        Case("qlora", "features"),
        Case("offload", "features"),
        Case("tiles", "features", "gpu"),
        Case("short-tail", "features", "hopper"),
        Case("fp8", "features"),
        Case("fp8-product", "kernels", "fp8"),
        Case("hopper-fp8-cast", "kernels", "hopper"),
        Case("hopper-fp8-mlp", "kernels", "hopper"),
        Case("fp8-experts", "features"),
        Case("hopper-fp8-grouped", "kernels", "hopper"),
        Case("vision", "features"),
        Case("sampling", "features"),
        Case("paged-attention", "kernels", "gpu"),
        Case("window", "features"),
        Case("hopper-logsumexp", "kernels", "hopper"),
        Case("sinks", "features"),
        Case("sandwich", "features"),
        Case("hopper-wide-attention", "kernels", "hopper"),
        Case("hopper-gelu-mlp", "kernels", "hopper"),
        Case("hopper-lora-gelu-mlp", "kernels", "hopper"),
        Case("hopper-fp8-gelu-mlp", "kernels", "hopper"),
        Case("mamba", "features"),
        Case("jla-state-space", "kernels", "deltanet"),
        Case("streams", "features"),
        Case("hopper-indexed-attention", "kernels", "hopper"),
        Case("blockwise-attention", "portable"),
        Case("portable-kernels", "portable"),
        Case("cudnn-attention", "kernels", "packed cudnn"),
        Case("cudnn-attention-unpacked", "kernels", "cudnn"),
        Case("cudnn-wide-heads", "kernels", "wide cudnn"),
        Case("dense-cudnn", "features", "hopper", variables=_WITHOUT_HOPPER),
        Case("dense-unpacked", "features", "cudnn", variables=_WITHOUT_HOPPER),
        Case("batched-grouped", "kernels", "gpu"),
        Case("moe-batched", "features", "hopper", variables=_WITHOUT_HOPPER),
        Case("cudnn-images", "kernels", "packed cudnn"),
        Case("vision-cudnn", "features", "hopper", variables=_WITHOUT_HOPPER),
        Case("cudnn-window", "kernels", "packed cudnn"),
        Case("cudnn-sinks", "kernels", "packed cudnn"),
        Case("sinks-cudnn", "features", "hopper", variables=_WITHOUT_HOPPER),
        Case("cudnn-window-unpacked", "kernels", "cudnn"),
        Case("cudnn-sinks-unpacked", "kernels", "cudnn"),
        Case("cudnn-latent-heads", "kernels", "latent cudnn"),
        Case("latent-attention", "features"),
        Case("prediction", "features"),
        Case("fused-projections", "features"),
        Case("float32", "features", "gpu"),
        Case("lora-experts", "features"),
        Case("qlora-experts", "features"),
        Case("fp8-current", "features"),
        Case("te-attention", "kernels", "te"),
        Case("te-fp8-product", "kernels", "te"),
        Case("te-fp8", "features", "te"),
        *(Case(name, "features", "devices", alone=True) for name in ("fsdp", "tensor")),
        *(Case(name, "collectives", "devices", alone=True) for name in _COLLECTIVES + _EXCHANGES),
        Case("first-use", "start", "gpu", alone=True),
    )
}
