"""One cost model, for the rewrite search, the borders, the precision search and the estimate."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property

from msgspec.structs import replace

from opfit.cost.work import Work, work_of
from opfit.ir.graph import Node
from opfit.targets.devices import Device, Rates, Slowdown
from opfit.targets.legality import LegalityChecker
from opfit.targets.schema import Target
from opfit.targets.schemes import resolve_scheme

MEMORY = "memory"
"""What an engine's wait for memory is listed under."""
RISK_FACTOR = 4.0
"""How much more a node counts in a search if the vendor doubts it."""
HOST = Rates(
    node=1000,
    mac=0.06,
    depthwise_mac=0.15,
    elements={"product": 0.3, "curve": 1, "light": 0.3, "transpose": 1, "cut": 0.3, "reshape": 0},
)
"""A nominal host: four Cortex-A73 cores in float32, on which MobileNetV2 takes about 21 ms."""
_UNKNOWN = Rates(
    node=2000,
    mac=1 / 16,
    depthwise_mac=1 / 16,
    elements={"product": 1, "curve": 1, "light": 1, "transpose": 1.5, "cut": 1, "reshape": 1 / 8},
)
"""These rank alternatives where no timings exist. They predict no chip's milliseconds."""
_NO_SLOWDOWN = Slowdown(1, 1)


def time_at(rates: Rates, work: Work, slowdown: Slowdown = _NO_SLOWDOWN, lanes: int = 1) -> float:
    if work.kind != "product" and work.kind not in rates.elements:
        return 0.0
    time = work.elements * rates.elements.get(work.kind, 0)
    if work.kind != "product":
        return rates.node + work.pieces * rates.piece + time * slowdown.elements
    idle = -work.channels % lanes / work.channels if work.channels else 0
    products = work.macs * (1 + idle) * rates.mac + work.depthwise_macs * rates.depthwise_mac
    both = products * slowdown.macs, work.weights * rates.weight * slowdown.elements
    busy = max(both) if rates.overlaps else sum(both)
    return rates.node * work.launches + time * slowdown.elements + busy


class CostModel:
    """Nanoseconds on a device, in one precision."""

    def __init__(self, target: Target, precision: str, device: Device) -> None:
        self.device = device
        self._first, self._last = next(iter(device.engines)), next(reversed(device.engines))
        precision = target.ruled_as(precision)
        self._slowdown = device.precisions.get(precision) or _by_bits(target, precision)

    @classmethod
    def for_search(cls, checker: LegalityChecker) -> CostModel:
        """A bound cannot tell two graphs of equal work apart, so it is not used to choose."""
        device = checker.target.devices.get(checker.device or "")
        is_known = device and device.basis == "fitted"
        chosen = device if device and is_known else _unknown(checker.target)
        return cls(checker.target, checker.precision, chosen)

    @cached_property
    def least_per_node(self) -> float:
        return min(rates.node for rates in self.device.engines.values())

    @cached_property
    def least_per_element(self) -> float:
        return min(rates.elements.get("light", 0) for rates in self.device.engines.values())

    def parts(self, work: Work, engine: str | None = None) -> Iterator[tuple[str, float]]:
        """The time on each engine that the work passes through."""
        device, helper = self.device, self.device.rearranges_on
        if engine == helper and work.kind == "product":  # It only reorders the data.
            engine = None
        engine = engine if engine and engine in device.engines else self._first
        yield from self._on(engine, work)
        if work.steps:
            for name, time in self._on(self._last, Work("curve", work.elements // work.steps)):
                yield name, time * work.steps
        if helper and engine == self._first:
            for size in work.rearranged:
                yield from self._on(helper, Work("transpose", 2 * size))

    def _on(self, engine: str, work: Work) -> Iterator[tuple[str, float]]:
        rates = self.device.engines[engine]
        yield engine, time_at(rates, work, self._slowdown, self.device.lanes)
        if rates.stall and work.kind in rates.elements:
            yield MEMORY, work.elements * rates.stall * self._slowdown.elements

    def time(self, node: Node, engine: str | None = None) -> float:
        return sum(time for _, time in self.parts(work_of(node), engine))

    def conversion(self, elements: int) -> float:
        """To convert a tensor of so many elements between this precision and another."""
        return sum(time for _, time in self.conversion_parts(elements))

    def conversion_parts(self, elements: int) -> Iterator[tuple[str, float]]:
        return self._on(self._last, Work("light", 2 * elements))

    def least_time(self, node: Node) -> float:
        """On whichever engine suits it best."""
        work = work_of(node)._replace(channels=0)
        times = (sum(time for _, time in self._on(each, work)) for each in self._engines_for(work))
        return min(filter(None, times), default=0)

    def _engines_for(self, work: Work) -> list[str]:
        is_product = work.kind == "product"
        return [name for name, rates in self.device.engines.items() if rates.mac or not is_product]

    def takes_detour(self, node: Node) -> bool:
        """Whether a product has its data reordered, which a convolution in its place may spare."""
        return bool(
            self.device.rearranges_on and node.op in ("Gemm", "MatMul") and work_of(node).rearranged
        )

    def saving_on_host(self, node: Node, engine: str | None) -> int:
        """The time that the host saves, as the bytes that cross a border in that time."""
        if not self.device.border_byte:
            return 0
        saved = self.time(node, engine) - time_at(HOST, work_of(node))
        return max(int(saved / self.device.border_byte), 0)


def _unknown(target: Target) -> Device:
    """A device of which only the ranking of its engines is known."""

    def slowed(factor: float) -> Rates:
        elements = {kind: rate * factor for kind, rate in _UNKNOWN.elements.items()}
        mac = _UNKNOWN.mac * factor
        return replace(_UNKNOWN, mac=mac, depthwise_mac=mac, elements=elements)

    engines = {name: slowed(engine.slowdown) for name, engine in target.engines.items()}
    return Device(engines={"": _UNKNOWN, **engines})


def _by_bits(target: Target, precision: str) -> Slowdown:
    """A product's time grows with the width of both its factors, and traffic with its own."""

    def bits(name: str) -> tuple[int, int]:
        given = target.precisions[name].scheme
        scheme = resolve_scheme(given) if given else None
        return (scheme.activations.bits, scheme.weights.bits) if scheme else (32, 32)

    activations, weights = (a / b for a, b in zip(bits(precision), bits(target.default_precision)))
    return Slowdown(activations * weights, activations)
