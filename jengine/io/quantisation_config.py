"""Read a config's `quantization_config`: which forms the files' tensors may have, or why they cannot be decoded."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple, NoReturn

from jengine.errors import ConfigError
from jengine.io.hub import QUANTISATION, read_json

SUPPORTED = "FP8, MXFP4, and INT4 in compressed-tensors"
WAY_OUT = "load its unquantised twin, which a model card usually names as the base model"
_KEYS = ("quantization_config", "compression_config")  # Early compressed-tensors wrote the second.
_FORMATS = ("float-quantized", "naive-quantized", "pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized")
# The rows and columns that share a scale. None stands for the whole axis.
Block = tuple[int | None, int | None]
MX_BLOCK: Block = (1, 32)


class Scheme(NamedTuple):
    """One form that a weight may have. The files show which weights have it."""

    values: Literal["fp8", "mxfp4", "int4"]
    block: Block
    symmetric: bool = True
    # Which weights have it by the config's account. These are read only for a model without files.
    experts_only: bool = False
    exempt: tuple[str, ...] = ()


def split_quantisation(config: Mapping[str, Any]) -> tuple[dict[str, Any], list[Scheme]]:
    """The config of the decoded model, and the schemes of its files."""
    plain, schemes = dict(config), []
    for key in _KEYS:
        if plain.get(key):
            settings = _mapping(key, plain.pop(key))
            schemes += [scheme._replace(exempt=_exempt(settings)) for scheme in _schemes(settings)]
    if isinstance(plain.get("text_config"), Mapping):
        plain["text_config"], of_text = split_quantisation(plain["text_config"])
        schemes += of_text
    return plain, list(dict.fromkeys(schemes))


def schemes_beside(folder: Path) -> list[Scheme]:
    """Those of a folder whose config.json names none."""
    if not (folder / QUANTISATION).exists():
        return []
    settings = _mapping(QUANTISATION, read_json(folder / QUANTISATION).get("quantization"))
    # With no algorithm only the cache is quantised, and its scales must still be passed over.
    return _schemes({"quant_method": "modelopt", "quant_algo": settings.get("quant_algo") or "FP8"})


def _schemes(settings: Mapping[str, Any]) -> list[Scheme]:
    method = str(settings.get("quant_method")).lower()
    if method == "fp8":
        return _fp8(settings)
    if method == "mxfp4":
        return [Scheme("mxfp4", MX_BLOCK, experts_only=True)]
    if method in ("compressed-tensors", "compressed_tensors"):
        return _compressed_tensors(settings)
    if settings.get("quant_algo") == "FP8":  # As NVIDIA's Model Optimizer writes it.
        return [Scheme("fp8", (None, None))]
    algorithm = f" with quant_algo {settings['quant_algo']!r}" if settings.get("quant_algo") else ""
    _refuse(f"quant_method {settings.get('quant_method')!r}{algorithm}")


def _exempt(settings: Mapping[str, Any]) -> tuple[str, ...]:
    lists = (settings.get(key) for key in ("modules_to_not_convert", "ignore", "ignored_layers"))
    return tuple(name for names in lists if isinstance(names, list) for name in names if isinstance(name, str))


def _fp8(settings: Mapping[str, Any]) -> list[Scheme]:
    if settings.get("expert_dtype") not in (None, "fp8"):
        _refuse(f"expert_dtype {settings['expert_dtype']!r}")
    if "weight_block_size" not in settings:  # vLLM then expects one scale, and transformers blocks of 128.
        return [Scheme("fp8", (None, None)), Scheme("fp8", (128, 128))]
    block = settings["weight_block_size"]
    return [Scheme("fp8", (None, None) if block is None else _block("weight_block_size", block))]


def _compressed_tensors(settings: Mapping[str, Any]) -> list[Scheme]:
    if settings.get("transform_config"):
        _refuse("a transform_config, which rotates the weights,")
    if (sparsity := _mapping("sparsity_config", settings.get("sparsity_config")).get("format")) not in (None, "dense"):
        _refuse(f"the sparse format {sparsity!r}")
    schemes = []
    for name, group in _mapping("config_groups", settings.get("config_groups")).items():
        group = _mapping(name, group)
        if weights := _mapping(f"{name}.weights", group.get("weights")):
            if (form := group.get("format") or settings.get("format")) not in (*_FORMATS, "mixed-precision"):
                _refuse(f"the format {form!r}")
            schemes.append(_of_weights(weights))
    # With only its cache or activations quantised, a model still has their scales to pass over.
    return schemes or [Scheme("fp8", (None, None))]


def _of_weights(weights: Mapping[str, Any]) -> Scheme:
    kind, bits, symmetric = weights.get("type", "int"), weights.get("num_bits", 8), weights.get("symmetric", True)
    if weights.get("actorder") in (True, "group", "dynamic"):
        _refuse(f"actorder {weights['actorder']!r}, which reorders the columns by g_idx,")
    block = _block_of(weights)
    if (kind, bits) == ("int", 4):
        return Scheme("int4", block, bool(symmetric))
    if (kind, bits) == ("float", 8) and symmetric:
        return Scheme("fp8", block)
    if (kind, bits, block) == ("float", 4, MX_BLOCK) and symmetric:
        return Scheme("mxfp4", block)
    _refuse(f"{'' if symmetric else 'asymmetric '}type {kind!r} with num_bits {bits!r}")


def _block_of(weights: Mapping[str, Any]) -> Block:
    size = weights.get("group_size")
    strategy = weights.get("strategy") or ("tensor" if size is None else "channel" if size == -1 else "group")
    if strategy == "tensor":
        return None, None
    if strategy == "channel":
        return 1, None
    if strategy == "group":
        return 1, _size("group_size", size)
    if strategy == "block":
        return _block("block_structure", weights.get("block_structure"))
    _refuse(f"the strategy {strategy!r}{' of NVFP4' if strategy == 'tensor_group' else ''}")


def _block(key: str, value: Any) -> Block:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise ConfigError(f"quantization_config: {key}: expected two sizes such as [128, 128], got {value!r:.80}")
    return _size(key, value[0]), _size(key, value[1])


def _size(key: str, value: Any) -> int:
    if type(value) is not int or not 0 < value < 2**31:
        raise ConfigError(f"quantization_config: {key}: expected a positive integer, got {value!r:.80}")
    return value


def _mapping(key: str, value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping | None):
        where = key if key in _KEYS else f"quantization_config: {key}"
        raise ConfigError(f"{where}: expected a dict, got {value!r:.80}")
    return value or {}


def _refuse(what: str) -> NoReturn:
    raise ConfigError(f"quantization_config: {what} is not supported (only {SUPPORTED} are); {WAY_OUT}")
