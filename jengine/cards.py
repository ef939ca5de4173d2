"""The NVIDIA GPUs that a run can be planned for."""

from typing import NamedTuple

GIB = 2**30


class Card(NamedTuple):
    name: str  # As `jengine plan --gpu` takes it.
    device_kind: str  # As the driver names it.
    compute_capability: str
    memory_gib: float  # What CUDA offers of it, which is less than the maker's figure.
    peak_tflops: float  # The maker's figure for dense bfloat16, with float32 sums.


H100 = Card("h100", "NVIDIA H100 80GB HBM3", "9.0", 79.1, 989)
CARDS = {
    card.name: card
    for card in (
        H100,
        Card("h200", "NVIDIA H200", "9.0", 139.7, 989),
        Card("b200", "NVIDIA B200", "10.0", 178.3, 2250),
        Card("a100", "NVIDIA A100-SXM4-80GB", "8.0", 79.1, 312),
        Card("a100-40gb", "NVIDIA A100-SXM4-40GB", "8.0", 39.4, 312),
        Card("l40s", "NVIDIA L40S", "8.9", 44.3, 362),
        Card("rtx4090", "NVIDIA GeForce RTX 4090", "8.9", 23.5, 165),
        Card("rtx5090", "NVIDIA GeForce RTX 5090", "12.0", 31.3, 209.5),
    )
}
