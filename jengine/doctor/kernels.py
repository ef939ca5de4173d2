"""Each fast kernel against its portable twin, at real models' widths and at awkward ones."""

import jax

from jengine.doctor.cases import Figures
from jengine.errors import require
from jengine.kernels.compare import Trial, compare
from jengine.kernels.gate import Use
from jengine.kernels.hopper import ROTATED_WIDTHS
from jengine.parallel.mesh import make_mesh
from jengine.step.platform import compiler_options

_ATTENTION = [((16, 8, 128), None), ((9, 3, 64), 4096)]
# Over a short sum the narrow accumulator loses nothing, so the first is held to bfloat16's rounding.
_FP8 = [((96, 64), 200, 2**-7), ((6144, 2048), None)]
# For each kernel: its widths, then the tokens and the tolerance where they are not those of its first use.
_SIZES: dict[str, list] = {
    "hopper-attention": [*_ATTENTION, ((16, 16, 72), 4060), ((1, 1, 80), 201)],
    "hopper-logsumexp": [((16, 2, 64), None)],
    "hopper-wide-attention": [((16, 8, 256), None), ((8, 1, 512), None), ((3, 3, 192), 201)],
    "hopper-indexed-attention": [((16, 2, 256), None), ((3, 1, 128), 201)],
    "hopper-gelu-mlp": [((2560, 10240), None)],
    "hopper-lora-mlp": [((4096, 12288), None), ((64, 256), 256)],
    "hopper-lora-gelu-mlp": [((2560, 10240), None)],
    "hopper-fp8-cast": [((2048,), 4096), ((384,), 128)],
    "hopper-fp8-mlp": [((2048, 6144), None)],
    "hopper-fp8-gelu-mlp": [((1152, 6912), None)],
    "hopper-fp8-grouped": [((768, 2048), None), ((128, 384), 384), ((512, 1024), 32768)],
    "hopper-mlp": [((2048, 6144), None), ((64, 256), 256), ((576, 1536), 768), ((1024, 2816), 4352)],
    "hopper-norm": [((2048,), None), ((1536,), 96), ((5120,), 96)],
    "hopper-rotated-norm": [((width,), tokens) for width in ROTATED_WIDTHS for tokens in (None, 48)],
    "hopper-grouped": [
        ((2048, 768), None),
        ((256, 384), 256),
        ((1024, 512), 32768),
        ((2880, 2880), None),
        ((2816, 704), None),
        ((2688, 1856, 1856), None),
    ],
    # The first two take several batches, and the last is an adapter's.
    "batched-grouped": [((1536, 2048), 8320), ((2880, 5760), None), ((16, 2048), None)],
    "hopper-rows": [((2048, 8), None), ((2048, 1), None), ((256, 3), 9), ((1280, 2), 4100)],
    "paged-attention": [
        ((16, 8, 128, 128), None),
        ((9, 3, 64, 64), 201),
        ((4, 4, 192, 128), 201),
        ((8, 1, 512, 512), 201),
    ],
    # The library cuts a sequence into pieces when it has few heads.
    "jla-delta-rule": [((16, 32, 128, 128), None), ((16, 16, 128, 128), 4096), ((2, 6, 64, 128), 200)],
    "jla-state-space": [((8, 64, 128, 64), None), ((1, 4, 256, 80), 4096)],
    # The last is so large that its backward pass takes the key heads in two turns.
    "cudnn-attention": [*_ATTENTION, ((32, 8, 128), 5376)],
    "cudnn-attention-unpacked": [((16, 8, 128), None), ((9, 3, 64), 2044)],
    "cudnn-window": [((16, 8, 128), None)],
    "cudnn-window-unpacked": [((9, 3, 64), 2044)],
    "cudnn-sinks": [((16, 2, 64), None)],
    "cudnn-sinks-unpacked": [((16, 2, 64), 512)],
    "cudnn-images": [((16, 16, 64), None), ((4, 2, 72), 2500)],
    "te-attention": _ATTENTION,
    "fp8-product": _FP8,
    "te-fp8-product": _FP8,
}
TRIALS = {name: [Trial(Use(name, widths), *rest) for widths, *rest in sizes] for name, sizes in _SIZES.items()}
# Only some cards take these widths, so they are cases of their own.
TRIALS["cudnn-wide-heads"] = [Trial(Use("cudnn-attention", (8, 2, 256)))]
TRIALS["cudnn-latent-heads"] = [Trial(Use("cudnn-attention-unpacked", (8, 8, 192, 128)))]
# Each is so large that its kernels launch more blocks than the card holds at once.
TRIALS["hopper-short-blocks"] = [
    Trial(Use("hopper-attention", (64, 8, 128)), 8192, short_blocks=True),
    Trial(Use("hopper-mlp", (2048, 6144)), 8192, short_blocks=True),
    Trial(Use("hopper-grouped", (4096, 2048)), 12288, short_blocks=True),
    Trial(Use("hopper-fp8-grouped", (4096, 4096)), 12288, short_blocks=True),
]


def check(name: str) -> Figures:
    device = jax.local_devices()[0]
    verdicts = list(compare(TRIALS[name], device, compiler_options(make_mesh(devices=[device]))))
    problems = [f"{trial.use}: {x.problem}" for trial, x in zip(TRIALS[name], verdicts, strict=True) if x.problem]
    require(not problems, "; ".join(problems))
    return {"difference": max(verdict.difference or 0.0 for verdict in verdicts)}
