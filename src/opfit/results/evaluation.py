"""What `evaluate` measured."""

from __future__ import annotations

from opfit.results.display import Summarized
from opfit.results.quantization import OutputAccuracy, Pair, TaskMeasure


class Evaluation(Summarized, frozen=True):
    """The quantized stages of a folder against its float ones."""

    format: int
    target: str
    precision: str
    samples: int
    outputs: tuple[OutputAccuracy, ...] = ()
    task: TaskMeasure | None = None
    perplexity: Pair | None = None
    """For a language model."""
    unmeasured: tuple[str, ...] = ()
    """The outputs that never varied, or whose shape did."""
