"""Tiny vision-language models with their processors' files, and transformers' own processors for them."""

import io
import json

import numpy as np
from PIL import Image

from jengine.data.chat import Renderer
from jengine.io.load import load_model
from jengine.io.tokenizer import load_processor, load_tokenizer
from support import CHATML, write_tokenizer
from vision_support import TINY_GEMMA3, TINY_GEMMA4_MOE, TINY_IDEFICS3, TINY_QWEN3_VL

_TILES = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
_PARTS = "{% for x in m.content %}{{ PLACEHOLDER if x.type == 'image' else x.text }}{% endfor %}"
FAMILIES = {
    # As in SmolVLM, the processor has a template of its own, and that one takes only lists.
    "idefics3": (
        TINY_IDEFICS3,
        ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *_TILES],
        _PARTS.replace("PLACEHOLDER", "'<image>'"),
        {"image_processor_type": "Idefics3ImageProcessor", "processor_class": "Idefics3Processor"}
        | {"size": {"longest_edge": 60}, "max_image_size": {"longest_edge": 24}},
    ),
    "qwen3_vl": (
        TINY_QWEN3_VL,
        ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"],
        "{% if m.content is string %}{{ m.content }}{% else %}"
        + _PARTS.replace("PLACEHOLDER", "'<|vision_start|><|image_pad|><|vision_end|>'")
        + "{% endif %}",
        {"image_processor_type": "Qwen2VLImageProcessorFast", "processor_class": "Qwen3VLProcessor"}
        | {"size": {"shortest_edge": 256, "longest_edge": 4096}, "patch_size": 4, "merge_size": 2},
    ),
    "gemma3": (
        TINY_GEMMA3,
        ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
        _PARTS.replace("PLACEHOLDER", "'<start_of_image>'"),
        {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 24, "width": 24}},
    ),
    "gemma4": (
        TINY_GEMMA4_MOE | {"vision_config": TINY_GEMMA4_MOE["vision_config"] | {"position_embedding_size": 500}},
        ["<|image|>", "<|video|>", "<|image>", "<image|>", "<|audio|>"],
        _PARTS.replace("PLACEHOLDER", "'<|image|>'"),
        {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 2, "max_soft_tokens": 140},
    ),
}
IMAGE = 260  # After the bytes and the special tokens of `write_tokenizer`.


def write_model(folder, family):
    from tokenizers import Tokenizer

    config, tokens, content, images = FAMILIES[family]
    tokenizer = Tokenizer.from_file(file := str(write_tokenizer(folder) / "tokenizer.json"))
    tokenizer.add_special_tokens(tokens)
    tokenizer.save(file)
    text = config["text_config"] | {"vocab_size": 280, "num_hidden_layers": 1, "layer_types": None, "eos_token_id": 258}
    ids = {"image_token_id": IMAGE, "image_token_index": IMAGE, "video_token_id": IMAGE + 1}
    ids = {key: x for key, x in ids.items() if key in config}
    files = {
        "config.json": config | ids | {"text_config": text},
        "chat_template.json": {"chat_template": CHATML.replace("{{ m.content }}", content)},
        "preprocessor_config.json": images,
        **({"processor_config.json": {"image_seq_len": 9}} if family == "idefics3" else {}),
        **({"processor_config.json": {"image_seq_length": 9}} if family == "gemma3" else {}),
    }
    for name, settings in files.items():
        (folder / name).write_text(json.dumps(settings))
    return folder


def renderer_of(folder, max_pixels=None):
    tokenizer, build = load_tokenizer(folder), load_model(folder, pretrained=False).architecture.processor
    return Renderer(tokenizer, load_processor(build, folder, tokenizer, max_pixels))


def reference_of(folder):
    """Put together by hand, as AutoProcessor needs torchvision for Qwen3-VL, and in transformers 5.17 for both."""
    import transformers
    from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

    class WithoutVideo(transformers.Qwen3VLProcessor):
        @classmethod
        def get_attributes(cls):
            return ["image_processor", "tokenizer"]

    class OnlyImages(transformers.Gemma4Processor):
        def check_argument_for_proper_class(self, *_):
            pass

    kind, images, markers = {
        "idefics3": (transformers.Idefics3Processor, Idefics3ImageProcessorPil, ""),
        "qwen3_vl": (WithoutVideo, transformers.Qwen2VLImageProcessorPil, ""),
        "gemma3": (
            transformers.Gemma3Processor,
            transformers.Gemma3ImageProcessorPil,
            "<image_soft_token> <start_of_image> <end_of_image>",
        ),
        "gemma4": (
            OnlyImages,
            transformers.Gemma4ImageProcessorPil,
            "<|image|> <|image> <image|> <|audio|> <|call|> <|call|>",
        ),
    }[json.loads((folder / "config.json").read_text())["model_type"]]
    settings, _ = kind.get_processor_dict(folder)
    settings.pop("processor_class", None)
    named = dict(
        zip(
            ("image_token", "boi_token", "eoi_token", "audio_token", "boa_token", "eoa_token"),
            markers.split(),
            strict=False,
        )
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **named)
    settings |= {"feature_extractor": None, "video_processor": None} if kind is OnlyImages else {}
    return kind(image_processor=images.from_pretrained(folder), tokenizer=tokenizer, **settings)


def noise(width, height, channels=3):
    values = np.random.default_rng([width, height]).integers(256, size=(height, width, channels), dtype=np.uint8)
    return Image.fromarray(values.squeeze(-1) if channels == 1 else values)


def encoded(image, kind="PNG", **settings):
    image.save(file := io.BytesIO(), kind, **settings)
    return file.getvalue()
