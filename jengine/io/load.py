"""load_model."""

import dataclasses
import functools
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jengine.errors import ConfigError, require_choice
from jengine.fp8.convert import RECIPES, with_fp8
from jengine.io import classifier, peft, vocabulary, yarn
from jengine.io.companions import read_companions, tokenizer_in, with_named_tokenizer, with_tokenizer, with_tokenizer_of
from jengine.io.hub import locate, locate_weights
from jengine.io.locations import is_url
from jengine.io.model_config import build, read_config, stretched
from jengine.io.quantisation_config import Scheme, schemes_beside, split_quantisation
from jengine.io.stored_forms import forms_in_config
from jengine.io.tensors import SafetensorsSource
from jengine.kernels import transformer_engine
from jengine.kernels.codes import Form
from jengine.kernels.fp8 import Recipe, product
from jengine.model import Architecture, Model
from jengine.model.loaded import WeightSource, WordSource
from jengine.transforms.freeze import with_frozen
from jengine.transforms.heads import with_heads
from jengine.transforms.lora import Lora, with_adapters
from jengine.transforms.quantise import CHOICES, own_forms, quantisable, with_forms

logger = logging.getLogger(__name__)


def load_model(
    name_or_folder: str | os.PathLike[str],
    *,
    dtype: Any = None,
    pretrained: bool = True,
    fp8: str | None = None,
    fp8_experts: bool = False,
    lora: Lora | str | os.PathLike[str] | None = None,
    quantize: str | None = None,
    heads: Mapping[str, Any] | None = None,
    freeze: str | Sequence[str] = (),
    kernels: str = "auto",
    new_tokens: str | Sequence[str] = (),
    revision: str | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    **config_overrides: Any,
) -> Model:
    """Open a Hugging Face model. No weight is read until `engine.init`.

    Args:
        name_or_folder: A name on the Hub, or a folder with config.json and safetensors, which may be a gs:// or s3://
            URL. Weights that are quantised as FP8, MXFP4 or INT4 are decoded, unless `quantize` is "stored".
        dtype: The compute type. By default, bfloat16 on a GPU and float32 on a CPU.
        pretrained: False gives random weights, and needs only config.json.
        fp8: "delayed" or "current" runs the layers' linears in FP8, with that scaling.
        fp8_experts: With `fp8="delayed"` and no `lora`, runs the routed experts in FP8 too.
        lora: Freezes the model and adds an adapter: a new one for a `Lora`, or PEFT's from a folder or the Hub.
        quantize: Holds the frozen linears and experts under `lora` as "nf4" (QLoRA), as "int8", or as they are
            "stored" in a quantised checkpoint.
        heads: Flax NNX modules on the final hidden states, by name.
        freeze: Patterns of the names of tensors that do not train.
        kernels: "te" selects Transformer Engine.
        new_tokens: Special tokens to add. They take spare rows, or the tables grow. Under LoRA their rows train.
        revision: A branch, tag or commit on the Hub. The result's `commit` is the one that was read.
        tokenizer: A name on the Hub or a folder, whose tokenizer takes the place of the model's own.
        **config_overrides: Values that replace those of config.json.

    Returns:
        The architecture, and where its weights lie.

    Raises:
        ConfigError: If the files cannot be read, or the model or a setting is not supported.
    """
    if fp8 is not None:
        require_choice("fp8", fp8, RECIPES)
    _check_fp8_experts(fp8_experts, fp8, lora)
    if not isinstance(lora, Lora | str | os.PathLike | None):
        raise ConfigError(f"lora: expected a jengine.Lora or an adapter's folder, got {lora!r}")
    if quantize is not None:
        _check_quantize(quantize, lora, fp8)
    if dtype is None:
        dtype = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    dtype = float_type(dtype, ("float32", "bfloat16"))
    require_choice("kernels", kernels, ("auto", "te"))
    if kernels == "te":
        transformer_engine.require(jax.local_devices()[0], dtype, with_fp8=fp8 is not None)
    new_tokens = vocabulary.check_new_tokens(new_tokens)
    if new_tokens and not isinstance(lora, Lora | None):
        raise ConfigError("new_tokens: an adapter brings its own tokens; to add more, export it merged and load that")
    folder = locate(name_or_folder, revision=revision)
    local = os.path.isdir(os.path.expanduser(name_or_folder))
    # The Hub's cache names a snapshot by its commit.
    commit = None if local or is_url(name_or_folder) else folder.name
    overrides = config_overrides if isinstance(lora, Lora | None) else peft.read_overrides(lora) | config_overrides
    config, family = read_config(folder, overrides)
    config, schemes = split_quantisation(config)
    schemes = schemes or schemes_beside(folder)
    if quantize == "stored" and not schemes:
        raise ConfigError(
            f'quantize="stored": {name_or_folder} has no quantization_config, so its weights are not stored quantised; '
            'use "nf4" or "int8"'
        )
    stored = base = build(family, config)
    companions, stored_size = read_companions(folder), stored.sizes.vocab_size
    if tokenizer is not None:
        companions = with_named_tokenizer(tokenizer, companions)

    new_rows: vocabulary.NewRows = {}
    chosen = (lora.tokens or ()) if isinstance(lora, Lora) else ()
    if new_tokens or any(isinstance(token, str) for token in chosen):
        opened = tokenizer_in(companions, config)
        if new_tokens:
            new_rows = vocabulary.add_tokens(opened, new_tokens, stored_size)
            companions = with_tokenizer(opened, companions)
        if isinstance(lora, Lora):
            # The base has no rows from here on, so the adapter must hold them all.
            grown = range(stored_size, max(new_rows, default=0))
            ids = vocabulary.token_ids(opened, [*chosen, *grown, *new_tokens])
            lora = dataclasses.replace(lora, tokens=list(dict.fromkeys(ids)))
    elif not isinstance(lora, Lora | None):
        lora = peft.locate_adapter(lora)
        _warn_of_other_base(peft.read_quantize(lora), quantize)
        companions = with_tokenizer_of(lora, companions)
        if (size := peft.vocab_size(lora, stored)) > stored_size:
            new_rows = {size - 1: ()}
    tables = vocabulary.table_tensors(stored) if new_rows else ()
    if max(new_rows, default=0) >= stored_size:
        config = vocabulary.with_vocab_size(config, max(new_rows) + 1)
        base = build(family, config)
        if base.checkpoint.constants != stored.checkpoint.constants:
            raise ConfigError(
                f"this model's vocabulary cannot grow past {stored_size}, since a hash depends on its size"
            )

    if stretch := stretched(config, overrides, family):
        base = base.replace(logs=[*base.reporting.logs, functools.partial(yarn.log_stretch, stretch)])

    @functools.cache
    def files() -> SafetensorsSource:
        """It downloads the weights, so it is called as late as can be: once the settings are known to be usable."""
        expected = classifier.with_stored_head(stored) if classifier.is_classifier(config) else stored
        return SafetensorsSource(locate_weights(name_or_folder, commit), expected, schemes)

    @functools.cache
    def source() -> WeightSource | None:
        if not pretrained:
            return None
        return vocabulary.WithNewRows(files(), tables, new_rows, stored_size) if new_rows else files()

    architecture = base
    preset: dict[str, Any] = {}
    if isinstance(lora, Lora):
        architecture = with_adapters(base, lora)
    elif lora is not None:
        architecture, lora, preset = peft.read_adapter(Path(lora), base, source())
    if heads is not None:
        architecture, weights = with_heads(architecture, heads)
        preset |= weights
    architecture = with_frozen(architecture, freeze)
    if fp8 is not None:
        delayed = fp8 == "delayed"
        recipe = transformer_engine.recipe(delayed) if kernels == "te" else Recipe(delayed, product)
        start_token = config.get("text_config", config).get("bos_token_id")
        architecture = with_fp8(architecture, recipe, start_token, experts=fp8_experts)
    words = files().words if quantize == "stored" and pretrained else None
    if quantize is not None:
        architecture = with_forms(architecture, _forms(architecture, quantize, words, schemes))
    if commit is not None and pretrained:
        logger.info("%s is at commit %s", name_or_folder, commit)
    return Model(
        *(str(name_or_folder), config, architecture, dtype, folder, source(), lora, preset, overrides, kernels),
        commit=commit,
        local=local,
        companions=companions,
        new_rows=new_rows,
        quantize=quantize,
        words=words,
    )


def _check_fp8_experts(wanted: Any, fp8: str | None, lora: Any) -> None:
    if not isinstance(wanted, bool):
        raise ConfigError(f"fp8_experts: expected True or False, got {wanted!r}")
    if wanted and fp8 != "delayed":
        raise ConfigError('fp8_experts: it needs fp8="delayed", since rows from several devices must share one scale')
    if wanted and lora is not None:
        raise ConfigError(
            "fp8_experts and lora: the frozen experts would be cast again at every use; choose one of them"
        )


def _check_quantize(quantize: Any, lora: Any, fp8: str | None) -> None:
    require_choice("quantize", quantize, CHOICES)
    if lora is None:
        raise ConfigError("quantize: a quantised weight cannot be trained, so it needs lora; set lora, or leave it out")
    if fp8 is not None:
        raise ConfigError("quantize and fp8: FP8 would round the quantised base a second time; choose one of them")


def _warn_of_other_base(trained: str | None, now: str | None) -> None:
    """A stored base has the same values whether or not it is decoded at once."""
    if trained not in (None, "stored", now):
        logger.warning("the adapter was trained with quantize=%r; with %r, its base has other values", trained, now)


def _forms(
    architecture: Architecture, quantize: str, words: WordSource | None, schemes: Sequence[Scheme]
) -> dict[str, Form]:
    if quantize != "stored":
        return own_forms(architecture, quantize)
    if words is None:
        return forms_in_config(architecture, schemes)
    return {name: form for name in quantisable(architecture) if (form := words.form(name)) is not None}


def float_type(dtype: Any, choices: tuple[str, ...]) -> jnp.dtype:
    try:
        name = jnp.dtype(dtype).name
    except TypeError:
        name = dtype
    require_choice("dtype", name, choices)
    return jnp.dtype(name)
