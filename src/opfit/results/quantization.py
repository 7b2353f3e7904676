"""What quantization did to a model's accuracy. Signal-to-noise ratios are in dB."""

from __future__ import annotations

from msgspec import Struct, field

from opfit.results.display import Summarized

DEFAULT_SQNR = 20.0


class OutputAccuracy(Struct, frozen=True):
    """One output, against the float stages, on samples that took no part in any choice."""

    name: str
    sqnr: float
    """The lower end of `interval`, which the floor applies to."""
    interval: tuple[float, float]
    """Where the ratio of the worst part lies, with 95% confidence."""
    cosine: float
    top1: float | None
    """How often the largest class is the same, for a classifier's output."""
    passed: bool
    parts: dict[str, float] = {}
    """The lower end for each part that has a range of its own, by its place."""


class Pair(Struct, frozen=True):
    exact: float = field(name="float")
    quantized: float = field(name="quantized")


class TaskMeasure(Struct, frozen=True):
    """How far the answers agree with the float model's, where 1 is fully."""

    name: str
    """top-1, decisions, matched detections, mask overlap, embedding cosine, perplexity (that of
    the float model over the quantized one's) or metric (the user's own)."""
    outputs: tuple[str, ...]
    agreement: float
    at_least: float
    """On other samples like these, with 95% confidence. The floor applies to this."""
    floor: float | None = None
    neighbours: float | None = None
    """For embeddings: the share of each sample's five nearest that stay among them."""
    accuracy: Pair | None = None
    """The share of answers that equal the labels."""
    perplexity: Pair | None = None

    @property
    def passed(self) -> bool:
        return self.floor is None or self.at_least >= self.floor


class LayerError(Struct, frozen=True):
    """A node, with those that the device fuses into it."""

    name: str
    """The user's node that it came from, with a number after # if other layers did too."""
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
    nodes: tuple[str, ...] = ()
    """The user's nodes in it."""
    share: float | None = None
    """Of the error at the outputs, to first order."""


class Blame(Struct, frozen=True):
    """A layer that keeps an output under the floor."""

    name: str
    op: str
    precision: str
    share: float
    """Its share of the error that remains."""
    reason: str
    """Why it was not promoted further."""


class Quantization(Summarized, frozen=True):
    passed: bool
    """Every output reaches `min_sqnr`, and the task's measure its own floor."""
    precision: str
    min_sqnr: float
    """-200 where only the task's measure has a floor."""
    calibration_samples: int
    held_out_samples: int
    """Those that the figures are of. They took no part in any choice."""
    outputs: tuple[OutputAccuracy, ...]
    metric: float | None = None
    """The mean of the user's own metric over the held-out samples."""
    layers: tuple[LayerError, ...] = ()
    """In the order that they run."""
    raised: tuple[LayerError, ...] = ()
    """The layers that were promoted to a higher precision than `precision`."""
    blamed: tuple[Blame, ...] = ()
    """The worst first. Empty if `passed`."""
    weights_8bit_share: float = 0
    """The share of the accelerator's multiply-adds that have 8-bit weights."""
    activations_8bit_share: float = 0
    """The share that have 8-bit activations too."""
    notes: tuple[str, ...] = ()
    """Warnings, a sentence each."""
    on_probes: bool = False
    """There were no samples, so the held-out inputs are generated ones."""
    streamed_steps: int = 0
    """For a model with state: over how many steps it was fed back."""
    task: TaskMeasure | None = None
    added_milliseconds: float | None = None
    """What promotions and added operators cost, by the estimate for the device."""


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
