"""The families' image processors: transformers' own, on Pillow. See `jengine.data.images.Processor`.

transformers is imported only when one is built, as `load_model` does not need it.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np


class _Idefics3:
    """Square tiles, and the whole image as one more."""

    frame, reserved = ("", ""), ()

    def __init__(self, folder: Path, tokenizer: Any, max_pixels: int | None) -> None:
        from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
        from transformers.models.idefics3.processing_idefics3 import Idefics3Processor

        self._images = images = Idefics3ImageProcessorPil.from_pretrained(folder)
        settings, _ = Idefics3Processor.get_processor_dict(folder)
        self._text = Idefics3Processor(images, tokenizer, **{k: v for k, v in settings.items() if k == "image_seq_len"})
        self.token, self._tile = self._text.image_token, images.max_image_size["longest_edge"]
        self.filler = self.token
        self._edge = images.size["longest_edge"]
        if max_pixels is not None:
            self._edge = min(self._edge, max(math.isqrt(max_pixels) // self._tile, 1) * self._tile)

    def expand(self, width: int, height: int) -> str:
        rows, columns = self._grid(width, height) if self._images.do_image_splitting else (1, 1)
        split = rows * columns > 1
        return self._text.replace_image_token({"rows": [[rows * split]], "cols": [[columns * split]]}, 0)

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """Not `get_number_of_image_patches`, which miscounts unless the longest edge is a whole number of tiles."""
        from transformers.models.idefics3.image_processing_pil_idefics3 import get_resize_output_image_size

        height, width = get_resize_output_image_size(np.empty((0, height, width)), self._edge)
        tile, ratio = self._tile, width / height
        long = math.ceil(max(width, height) / tile)
        short = math.ceil(int(long * tile / ratio if width >= height else long * tile * ratio) / tile)
        return (short, long) if width >= height else (long, short)

    def inputs(self, images: Sequence[Any]) -> dict[str, np.ndarray]:
        # All tiles have one size, so there is nothing to pad, and the mask would be all ones.
        [tiles] = self._images([images], do_resize=True, size={"longest_edge": self._edge}, do_pad=False).pixel_values
        return {"pixel_values": np.stack(tiles, dtype=np.float32)}


class _Qwen3VL:
    """Patches of the image at nearly its own size."""

    token = filler = "<|image_pad|>"
    reserved = ("<|video_pad|>",)
    frame = ("<|vision_start|>", "<|vision_end|>")

    def __init__(self, folder: Path, tokenizer: Any, max_pixels: int | None) -> None:
        # Qwen3VLProcessor itself needs torchvision, for video.
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

        images = Qwen2VLImageProcessorPil.from_pretrained(folder)
        # Despite their names, these are areas.
        size = {key: min(images.size[key], max_pixels or math.inf) for key in ("shortest_edge", "longest_edge")}
        self._images = Qwen2VLImageProcessorPil.from_dict(images.to_dict() | {"size": size, "do_resize": True})

    def expand(self, width: int, height: int) -> str:
        return self.token * (self._images.get_number_of_image_patches(height, width, {}) // self._images.merge_size**2)

    def inputs(self, images: Sequence[Any]) -> dict[str, np.ndarray]:
        return dict(self._images(images, return_tensors="np"))


class _Gemma3:
    """The whole image, resized to one square."""

    token, filler = "<start_of_image>", "<image_soft_token>"
    frame, reserved = ("", ""), ()

    def __init__(self, folder: Path, tokenizer: Any, max_pixels: int | None) -> None:
        from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil
        from transformers.models.gemma3.processing_gemma3 import Gemma3Processor

        self._images = Gemma3ImageProcessorPil.from_pretrained(folder)
        self._tokens = Gemma3Processor.get_processor_dict(folder)[0].get("image_seq_length", 256)

    def expand(self, width: int, height: int) -> str:
        return f"\n\n{self.token}{self.filler * self._tokens}<end_of_image>\n\n"

    def inputs(self, images: Sequence[Any]) -> dict[str, np.ndarray]:
        return {"pixel_values": self._images(images, do_pan_and_scan=False, return_tensors="np").pixel_values}


class _Gemma4:
    """The image in its own shape, resized to fill a budget of tokens."""

    token = filler = "<|image|>"
    frame, reserved = ("", ""), ("<|audio|>", "<|video|>")
    _BUDGETS = (70, 140, 280, 560, 1120)  # The model was trained on these.

    def __init__(self, folder: Path, tokenizer: Any, max_pixels: int | None) -> None:
        from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil

        self._images = images = Gemma4ImageProcessorPil.from_pretrained(folder)
        self._side = images.patch_size * images.pooling_kernel_size  # Of a token, in pixels.
        most = min(images.max_soft_tokens, (max_pixels or math.inf) / self._side**2)
        self._budget = max((budget for budget in self._BUDGETS if budget <= most), default=self._BUDGETS[0])

    def expand(self, width: int, height: int) -> str:
        from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

        patch, merge = self._images.patch_size, self._images.pooling_kernel_size
        size = get_aspect_ratio_preserving_size(height, width, patch, self._budget * merge**2, merge)
        return f"<|image>{self.filler * (math.prod(size) // self._side**2)}<image|>"

    def inputs(self, images: Sequence[Any]) -> dict[str, np.ndarray]:
        found = self._images(images, do_resize=True, max_soft_tokens=self._budget, return_tensors="np")
        return {name: found[name] for name in ("pixel_values", "image_position_ids")}


gemma3, gemma4, idefics3, qwen3_vl = _Gemma3, _Gemma4, _Idefics3, _Qwen3VL
