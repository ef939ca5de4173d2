from jengine.model import Family
from jengine_models.layers.attention import SelfAttention
from jengine_models.layers.basic import GatedMLP
from jengine_models.layers.config import DECODER_DEFAULTS, DecoderConfig
from jengine_models.layers.decoder import DecoderLayer, decoder
from jengine_models.layers.rope import Rope

DEFAULTS = DECODER_DEFAULTS | {
    "vocab_size": 32000,
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}


def build(config):
    sizes = DecoderConfig.read(config, sliding=True)
    mlp = GatedMLP(sizes.width, sizes.mlp_width, bias=False, std=sizes.std)
    layers = [
        DecoderLayer(sizes, SelfAttention(sizes, qkv_bias=False, out_bias=False, window=window), mlp)
        for window in sizes.windows
    ]
    return decoder(sizes, layers, Rope.from_config(config, sizes.head_width))


FAMILY = Family(DEFAULTS, build)
