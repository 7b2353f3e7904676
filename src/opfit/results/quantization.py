"""What quantization did to a model's accuracy. Signal-to-noise ratios are in dB."""

from __future__ import annotations

from msgspec import Struct


class OutputAccuracy(Struct, frozen=True):
    """One output, against the float stages, on the held-out samples."""

    name: str
    sqnr: float
    """Of the worst part, where the output joins parts of unlike range."""
    cosine: float
    top1: float | None
    """How often the largest class is the same, for an output of the shape [batch, classes]."""
    passed: bool
    parts: dict[str, float] = {}
    """The ratio of each such part, by its place: "[:, 4:22]"."""


class LayerError(Struct, frozen=True):
    """A node, with those that the device fuses into it."""

    name: str
    """The user's node that it came from."""
    op: str
    stage: int
    tensor: str
    """Its output, as the quantized stage names it."""
    precision: str
    own_sqnr: float
    """With exact inputs: what rounding its inputs, weights and output costs."""
    accumulated_sqnr: float
    """With the error of all the layers before it."""
    macs: int


class Blame(Struct, frozen=True):
    """A layer that keeps an output under the floor."""

    name: str
    op: str
    precision: str
    share: float
    """Its share of the error that remains."""
    reason: str
    """Why it was not raised further."""


class Quantization(Struct, frozen=True):
    passed: bool
    """Every output reaches `min_sqnr`. Also true where there were no samples to measure on."""
    precision: str
    min_sqnr: float
    calibration_samples: int
    held_out_samples: int
    outputs: tuple[OutputAccuracy, ...]
    metric: float | None
    """The mean of the user's own metric over the held-out samples."""
    layers: tuple[LayerError, ...]
    """In the order that they run."""
    raised: tuple[LayerError, ...]
    """The layers at a higher precision than `precision`."""
    blamed: tuple[Blame, ...]
    """The worst first. Empty if `passed`."""
    weights_8bit_share: float
    """The share of the accelerator's multiply-adds that have 8-bit weights."""
    activations_8bit_share: float
    """The share that have 8-bit activations too."""
    notes: tuple[str, ...] = ()
    """What was mended on the way, a sentence each."""


class DumpedTensor(Struct, frozen=True):
    """A tensor from a board, against the emulation."""

    tensor: str
    layer: str
    op: str
    sqnr: float
    """With the differences of all the layers before it."""
    own_sqnr: float
    """With the emulation restarted from the board's own earlier tensors."""
    cosine: float
    departs: bool


class DumpComparison(Struct, frozen=True):
    tensors: tuple[DumpedTensor, ...]
    """In the order that they are computed."""
    first_departure: DumpedTensor | None
    unmatched: tuple[str, ...]
    """The files that are named after no tensor."""
