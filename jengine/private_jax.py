"""Every private JAX name that jengine needs. Each is imported on use, so a JAX that moves one breaks only that use."""

from typing import Any


def coordinator() -> Any:
    """The client of the key-value store that `jax.distributed.initialize` connects to."""
    from jax._src import distributed

    return distributed.global_state.client


def cudnn_attention() -> Any:
    """The module of cuDNN's attention. `jax.nn.dot_product_attention` does not pass on its packed layout."""
    from jax._src.cudnn import fused_attention_stablehlo

    return fused_attention_stablehlo
