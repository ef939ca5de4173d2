"""Expected values from transformers on PyTorch, one Datum at a time."""

import contextlib
import copy
import functools
import sys
from unittest import mock

import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

from support import TINY


def save_random_model(folder, model_type, *, dtype=torch.float32, max_shard_size="1GB", fused=False, **settings):
    """Norms and biases are random too, so that leaving one out shows."""
    torch.manual_seed(0)
    sizes = {key: value for key, value in TINY.items() if key != "model_type"}
    settings = copy.deepcopy(settings if "vision_config" in settings else sizes | settings)
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = _kind(config).from_config(config)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if not tensor.is_floating_point():
                continue
            if name.endswith("A_log"):  # From heads that remember hundreds of tokens to ones that forget at once.
                tensor.copy_(torch.linspace(-6, 2, len(tensor)))
            if name.endswith(("_min", "_max")) and "o_proj" not in name:  # Limits that clip, beside infinite ones.
                tensor.fill_(1.5 if name.endswith("_max") else -1.2)
            if name.endswith("std_scale"):
                tensor.fill_(1)
            if tensor.ndim == 1 or name.endswith(
                ("_bias", "projection_weight", "embedding_table", "ple.conv1d.weight")
            ):
                tensor += 0.2 * torch.randn_like(tensor)
            if name.endswith("k_norm.weight") and model_type.startswith("gemma4"):  # Nothing else scales its scores.
                tensor *= len(tensor) ** -0.5
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size, save_original_format=not fused)
    return folder


def _kind(config):
    sees = hasattr(config, "vision_config")
    return transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM


def media(model, inputs):
    """With the batch axis that the processor gives."""
    given = {name: torch.tensor(x) for name, x in inputs.items() if name.startswith(("pixel", "image"))}
    if not given or model.config.model_type == "idefics3":
        return {name: x[None] for name, x in given.items()}
    types = "token_type_ids" if model.config.model_type == "gemma3" else "mm_token_type_ids"
    return given | {types: torch.tensor(inputs["input_ids"] == model.config.image_token_id).int()[None]}


def load(folder):
    model = _kind(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    # By default an indexer leaves ties to torch.topk, which has no rule for them.
    if hasattr(module := sys.modules[type(model).__module__], "select_topk_indices"):
        module.select_topk_indices = functools.partial(module.select_topk_indices, deterministic=True)
    return model


@contextlib.contextmanager
def wholly_in_float64(*modules):
    """Also where transformers casts to float32. On some CPUs, its own rounding moves a hybrid's gradients by 2e-4."""
    for module in modules:
        module.double()
    float_method = mock.patch.object(torch.Tensor, "float", torch.Tensor.double)
    with float_method, mock.patch.object(torch, "float32", torch.float64):
        yield


def score(folder, datums, *, backward=True, fused=False, balance=0.0, adapter=None, change=lambda model: None):
    """Log-probabilities by Datum, and the gradient of the weighted mean loss by tensor name.

    With `balance`, each Datum's loss gains that much of transformers' own balance loss. `adapter` is PEFT's folder.
    """
    model = load(folder)
    inner = model.model
    change(model)
    if adapter is not None:
        import peft

        model = peft.PeftModel.from_pretrained(model, adapter, is_trainable=True)
    weight_sum = sum(float(datum.loss_fn_inputs["weights"].sum()) for datum in datums)
    logprobs = {}
    for index, datum in enumerate(datums):
        ids, targets = (
            torch.tensor(datum.model_inputs["input_ids"]),
            torch.tensor(datum.loss_fn_inputs["target_tokens"]),
        )
        if hasattr(inner, "rope_deltas"):  # Qwen3-VL would carry an image's positions over to the next text.
            inner.rope_deltas = None
        options = media(model, datum.model_inputs) | ({"output_router_logits": True} if balance else {})
        with torch.set_grad_enabled(backward):
            output = model(ids[None].long(), **options)
        # PyTorch's float32 softmax over a real vocabulary rounds enough to move gradients by several times 1e-4.
        picked = -torch.nn.functional.cross_entropy(output.logits[0].double(), targets.long(), reduction="none")
        if backward:
            losses = balance * output.aux_loss - picked if balance else -picked
            ((losses * torch.tensor(datum.loss_fn_inputs["weights"])).sum() / weight_sum).backward()
        logprobs[index] = picked.detach().numpy()
    trained = {name: x for name, x in model.named_parameters() if backward and x.requires_grad}
    unused = (".indexer.", *(("vision_tower", "projector") if model.config.model_type == "mistral3" else ()))
    gradients = {name: x.grad for name, x in trained.items() if x.grad is not None or not any(map(name.count, unused))}
    if (
        backward and not fused and adapter is None
    ):  # transformers fuses experts as it loads them, and takes them apart to save them.
        gradients = revert_weight_conversion(model, gradients)
    return logprobs, {
        name: tensor.to(torch.promote_types(tensor.dtype, torch.float32)).numpy() for name, tensor in gradients.items()
    }
