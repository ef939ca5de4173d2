"""The released import path of `adapter_of`."""

from jengine.transforms.lora import Lora, adapter_of

__all__ = ["Lora", "adapter_of"]
