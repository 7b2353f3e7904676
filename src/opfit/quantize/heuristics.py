"""The quantizer's constants that were chosen by trial. benchmarks/ablation.py varies each one."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(slots=True)
class Heuristics:
    clip_weight: float = 4
    """How much more an error counts if it is from clipping, which hits the features that matter."""
    peak_weight: float = 300
    """The same in a model that gives scores: its rare, large activations are the detections."""
    least_importance: float = 0.001
    """How far gradients may lower that weight, for values that the outputs hardly depend on."""
    channel_clip_weight: float = 0.1
    """As `clip_weight`, for the tail of one channel."""
    doubt_power: float = 4
    """The lower, the more room an unsteady channel keeps for values that no sample showed."""

    least_benefit: float = 1.5
    """By what factor equalizing must lower a region's noise, since it takes room from channels."""
    worth_factors: float = 0.002
    worth_a_gain: float = 0.01
    """The shares of the permitted noise that a region must save, without and with a Mul."""
    shrinkage: float = 0.2
    """How far GPTQ distrusts correlations, for each column a row."""
    hessian_block: int = 768
    hessian_rows: int = 128
    """Of each sample."""
    gradient_samples: int = 6


HEURISTICS = Heuristics()
