"""Holding an output against the reference on all the inputs tried."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import cache

import numpy as np
from msgspec.structs import replace

from opfit.ir.graph import Array
from opfit.results.verification import EXACT_DB, OutputCheck
from opfit.runtime.runner import Tensors
from opfit.verify.jitter import Jumps
from opfit.verify.outputs import COARSE_FLOOR, as_array, check_output, has_nan, why_uninformative

_MAX_POOLED_SIZE = 4096
_SIGMOID_ERROR = 2**-22  # onnxruntime adds 0.5 last, so a small result has the rounding of that.


class Baseline:
    """What the reference gave for each feed. The first `samples` feeds are the user's."""

    def __init__(
        self,
        outputs: list[Tensors],
        samples: int,
        floor: float,
        jumps_on: Callable[[int], Jumps],
        sigmoids: Collection[str] = (),
    ) -> None:
        """`sigmoids` are the outputs that another runtime's Sigmoid gave."""
        self._sigmoids = sigmoids
        self.outputs = outputs
        self._samples = samples
        self.floor = floor
        self._jumps_on = cache(jumps_on)  # Several runs, so only a mismatch calls for it.
        spoilt = {index for index, each in enumerate(outputs) if has_nan(each)}
        # Rewrites need not agree on a made-up input for which the original means nothing.
        self._out_of_domain = spoilt - set(range(samples)) if len(spoilt) < len(outputs) else set()

    def check(self, name: str, results: Sequence[Tensors]) -> OutputCheck:
        """The first mismatch, or else the weakest match."""
        checks = []
        for index in range(len(results)):
            check = self._check_on([index], name, results)
            if check.outcome == "mismatch":
                probe = index - self._samples
                feed = f"sample {index}" if probe < 0 else f"probe {probe}"
                return replace(check, detail=f"on {feed}, {check.detail}")
            checks.append(check)
        matched = [index for index, check in enumerate(checks) if check.outcome == "match"]
        if not matched:
            return checks[0]
        expected = [as_array(outputs[name]) for outputs in self.outputs]
        # One small number may be chance. Small on every input, it is a range of its own.
        is_regular = len({array.shape for array in expected}) == 1
        if is_regular and expected[0].size <= _MAX_POOLED_SIZE and len(matched) > 1:
            pooled = self._check_on(matched, name, results)
            if pooled.outcome == "mismatch":
                return replace(pooled, detail=f"over all inputs, {pooled.detail}")
        weakest = min(
            (checks[i] for i in matched), key=lambda c: (c.sqnr or EXACT_DB, not c.detail)
        )
        why = why_uninformative(expected)
        return replace(weakest, outcome="unproven", detail=why) if why else weakest

    def _check_on(self, feeds: list[int], name: str, results: Sequence[Tensors]) -> OutputCheck:
        expected = _joined([as_array(self.outputs[index][name]) for index in feeds])
        got = _joined([as_array(results[index][name]) for index in feeds])
        if name in self._sigmoids and expected.shape == got.shape:
            got = np.where(abs(got - expected) <= _SIGMOID_ERROR, expected, got)
        lenient = not self._out_of_domain.isdisjoint(feeds)
        check = check_output(name, expected, got, self.floor, out_of_domain=lenient)
        # The coarse floor allows for tipped roundings already.
        has_slack = self.floor == COARSE_FLOOR and expected.dtype.kind == "f"
        if check.outcome != "mismatch" or expected.dtype != got.dtype or has_slack:
            return check
        noises = []
        for measured in map(self._jumps_on, feeds):
            if name not in measured:
                return check
            if (noise := measured[name]) is None:
                return OutputCheck(name, "unproven", detail="its shape hangs on a near-tie")
            if noise.shape != expected.shape[: noise.ndim]:
                return check
            noises.append(noise)
        noise = _joined(noises)
        return check_output(name, expected, got, self.floor, out_of_domain=lenient, noise=noise)


def _joined(arrays: Sequence[Array]) -> Array:
    """On a new last axis, so that the others keep their numbers."""
    return arrays[0] if len(arrays) == 1 else np.stack(arrays, -1)
