"""The NVIDIA GPUs that a run can be planned for."""

from typing import NamedTuple

GIB = 2**30


class Card(NamedTuple):
    name: str  # As `jengine plan --gpu` takes it.
    device_kind: str  # As the driver names it.
    compute_capability: str
    memory_gb: int  # The maker's figure.
    memory_gib: float  # What CUDA offers of it.
    peak_tflops: float  # The maker's figure for dense bfloat16, with float32 sums.
    gb_per_second: float  # The maker's figure for its memory's bandwidth.


H100 = Card("h100", "NVIDIA H100 80GB HBM3", "9.0", 80, 79.1, 989, 3350)
CARDS = {
    card.name: card
    for card in (
        H100,
        Card("h200", "NVIDIA H200", "9.0", 141, 139.7, 989, 4800),
        Card("b200", "NVIDIA B200", "10.0", 180, 178.3, 2250, 7700),
        Card("a100", "NVIDIA A100-SXM4-80GB", "8.0", 80, 79.1, 312, 2039),
        Card("a100-40gb", "NVIDIA A100-SXM4-40GB", "8.0", 40, 39.4, 312, 1555),
        Card("l40s", "NVIDIA L40S", "8.9", 48, 44.3, 362, 864),
        Card("rtx4090", "NVIDIA GeForce RTX 4090", "8.9", 24, 23.5, 165, 1008),
        Card("rtx5090", "NVIDIA GeForce RTX 5090", "12.0", 32, 31.3, 209.5, 1792),
    )
}
# Cards whose names hold one of those, and that have another peak or no known one.
_OTHER_PEAKS: dict[str, float | None] = {
    "h100pcie": 756,
    "h100nvl": 835,
    "h200nvl": 835,
    "gb200": 2500,
    "laptop": None,
    "rtxa1000": None,
}


def peak_tflops(device_kind: str) -> float | None:
    """By a part of the name, so that other forms of a card, such as an A100 for PCIe, have one too."""
    peaks = _OTHER_PEAKS | {card.name: card.peak_tflops for card in CARDS.values()}
    kind = device_kind.replace(" ", "").lower()
    return next((peak for name, peak in peaks.items() if name in kind), None)
