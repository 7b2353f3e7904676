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
    if (per_element := rates.elements.get(work.kind)) is None:
        return 0.0
    time = work.elements * per_element
    if work.kind != "product":
        return rates.node + time * slowdown.elements
    idle = -work.channels % lanes / work.channels if work.channels else 0
    products = work.macs * (1 + idle) * rates.mac + work.depthwise_macs * rates.depthwise_mac
    time += work.weights * rates.weight
    return rates.node + time * slowdown.elements + products * slowdown.macs


class CostModel:
    """Nanoseconds on a device, in one precision."""

    def __init__(self, target: Target, precision: str, device: Device) -> None:
        self.device = device
        self._first = next(iter(device.engines))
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
        device, helper, sizes = self.device, self.device.rearranges_on, work.rearranged
        if helper and engine == helper and work.kind == "product":  # It only reorders the data.
            engine, sizes = None, sizes or (work.elements,)
        engine = engine if engine and engine in device.engines else self._first
        yield engine, time_at(device.engines[engine], work, self._slowdown, device.lanes)
        if helper and engine == self._first:
            for size in sizes:
                moved = Work("transpose", 2 * size)
                yield helper, time_at(device.engines[helper], moved, self._slowdown)

    def time(self, node: Node, engine: str | None = None) -> float:
        return sum(time for _, time in self.parts(work_of(node), engine))

    def conversion(self, elements: int) -> float:
        """To convert a tensor of so many elements between this precision and another."""
        copy = Work("light", 2 * elements)
        return sum(time for _, time in self.parts(copy, self.device.rearranges_on))

    def least_time(self, node: Node) -> float:
        """On whichever engine suits it best."""
        work, engines = work_of(node), self.device.engines.values()
        return min(
            filter(None, (time_at(each, work, self._slowdown) for each in engines)), default=0
        )

    def takes_detour(self, node: Node) -> bool:
        """Whether a product has its data reordered, which a convolution in its place may spare."""
        return bool(self.device.rearranges_on and node.op != "Conv" and work_of(node).rearranged)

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
