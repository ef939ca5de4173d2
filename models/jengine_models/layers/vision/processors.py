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

    frame, video_token = ("", ""), None

    def __init__(self, folder: Path, tokenizer: Any, max_pixels: int | None) -> None:
        from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
        from transformers.models.idefics3.processing_idefics3 import Idefics3Processor

        self._images = images = Idefics3ImageProcessorPil.from_pretrained(folder)
        settings, _ = Idefics3Processor.get_processor_dict(folder)
        self._text = Idefics3Processor(images, tokenizer, **{k: v for k, v in settings.items() if k == "image_seq_len"})
        self.token, self._tile = self._text.image_token, images.max_image_size["longest_edge"]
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

    token, video_token = "<|image_pad|>", "<|video_pad|>"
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


idefics3, qwen3_vl = _Idefics3, _Qwen3VL
