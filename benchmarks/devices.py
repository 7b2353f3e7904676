"""Fit each device's rates, and measure their error with one family of networks left out at a time.

    python benchmarks/devices.py NETWORKS [--cycles RESULTS.jsonl]... [--write]

NETWORKS is the folder that published.py fills. RESULTS are lines that acuity.py printed; with them
the NN and TP engines of the Synaptics chips are fitted too. --write puts the rates into the target
files, and otherwise they are only printed.
"""

import argparse
import dataclasses
import json
import re
import tomllib
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from opfit.formats.onnx.load import load
from opfit.partition.stages import partition
from opfit.pipeline import driver, options
from opfit.pipeline.estimate import estimate
from opfit.targets.catalog import load_target
from opfit.targets.devices import Device, Rates, Slowdown
from opfit.targets.files import DATA
from opfit.targets.legality import LegalityChecker

TARGETS = {"SL1680": "synap", "SL1640": "synap", "K1": "spacemit", "K3": "spacemit"}
TARGETS |= dict.fromkeys(("SM8650", "SM8750", "QCS8550", "QCS6490"), "snpe-htp")
MARK = "# Devices. benchmarks/devices.py writes all from here on; see docs/estimates.md.\n"
FUSED = {
    "idioms": ("GeluTanh", "HardSwish", "L2Norm", "LayerNorm", "RMSNorm"),
    "fusions": dict.fromkeys(("Conv", "ConvTranspose"), ("Add", "Clip", "Mul", "Relu")),
}
"""What Acuity's lists of operations show it to fuse."""
OUTLIER = 0.1
PULL = 0.15
"""How strongly each rate is drawn to its starting value, which decides where the data cannot."""


def _rates(engine, **rates):
    return {(engine, name): rate for name, rate in rates.items()}


def starting_rates(device):
    """Nanoseconds, from the chip's peak rate and from round figures for its memory."""
    mac = 1e-3 / {"SL1680": 4, "SL1640": 0.8, "K1": 0.3, "K3": 1.5, "QCS6490": 3}.get(device, 15)
    if TARGETS[device] == "synap":
        tp = 0.12 if device == "SL1680" else 0.25
        return (
            _rates(
                "NN",
                node=1000,
                mac=mac,
                depthwise_mac=8 * mac,
                weight=0.05,
                product=0.03,
                light=0.03,
            )
            | _rates("TP", node=2400, piece=2400, curve=tp, light=tp, transpose=tp, cut=tp / 2)
            | _rates(
                "PPU",
                node=2e4,
                mac=0.06,
                depthwise_mac=0.2,
                product=1,
                curve=3,
                light=1,
                transpose=1,
            )
            # In the manual's profile, TP takes a whole cycle for a byte.
            | {("NN", "stall"): 0.05, ("TP", "stall"): 0.5 - tp}
            | _rates("", stage=4e5, border_byte=0.5)
        )
    element = 100 * mac
    kinds = {"product": element, "curve": 4 * element, "light": element, "transpose": 2 * element}
    engine = "NPU" if TARGETS[device] == "snpe-htp" else "AI cores"
    rates = _rates(
        engine, node=2e5 * element, mac=mac, depthwise_mac=20 * mac, weight=element, **kinds
    )
    return rates | _rates(engine, cut=element) | _rates("", stage=1e5, border_byte=10 * element)


def device_of(name, rates, error=None):
    """`rates` is by engine and name. The engine "" is the device, and "*" marks a precision."""
    tables = defaultdict(dict)
    for (table, key), rate in rates.items():
        tables[table][key] = rate
    own = tables.pop("", {})
    slowdowns = {t[1:]: Slowdown(**tables.pop(t)) for t in list(tables) if t.startswith("*")}
    engines = {}
    for engine, table in tables.items():
        plain = {key: table.pop(key) for key in list(table) if key in Rates.__struct_fields__}
        engines[engine] = Rates(**plain, elements=table, overlaps=engine == "NN")
    if TARGETS[name] == "synap":
        own |= {"lanes": 22 if name == "SL1680" else 4, "rearranges_on": "TP", **FUSED}
        # The manual's best rates are 7.9 and 1.7 TOP/s, and 1.6 and 0.45. The PPU's are for fp16.
        wide = Slowdown(4.6 if name == "SL1680" else 3.6, 2)
        slowdowns = {"int16": wide, "fp16": Slowdown(1, 2)} | slowdowns
    return Device(engines=engines, error=error, precisions=slowdowns, **own)


class Timing(NamedTuple):
    family: str
    precision: str
    amounts: dict
    """The milliseconds that each rate contributes, for each of its nanoseconds."""
    milliseconds: float


def amounts_of(stages, checker, rates):
    """The estimate is linear in the rates, piece by piece, so each is given its slope."""
    target, name = checker.target, checker.device
    rates = {key: rate for key, rate in rates.items() if not key[0].startswith("*")}

    def milliseconds(changed):
        device = device_of(name, rates | changed)
        as_default = dict.fromkeys(target.precisions, Slowdown(1, 1)) | device.precisions
        device = msgspec.structs.replace(device, precisions=as_default)
        checker.target = msgspec.structs.replace(target, devices={name: device})
        return estimate(stages, checker, records=False).milliseconds

    here = milliseconds({})
    slopes = {k: (milliseconds({k: x * 1.001}) - here) / (x * 0.001) for k, x in rates.items()}
    return slopes | {None: milliseconds(dict.fromkeys(rates, 0.0))}


def predicted(timing, rates):
    total = timing.amounts.get(None, 0)  # The host's part.
    for key, amount in timing.amounts.items():
        if key:
            group = "macs" if key[1].endswith("mac") else "elements"
            scales = key[0] and key[1] not in ("node", "piece")
            factor = rates.get((f"*{timing.precision}", group), 1) if scales else 1
            total += amount * rates[key] * factor
    return total


def fitted(timings, start, free):
    """Least squares on the logarithms, by Gauss and Newton.

    The rates of NN and TP start from figures read off single operations, so they are held harder,
    and a graph that meets a quirk of the compiler pulls no more than others (pseudo-Huber loss).
    """
    origin, is_compiler = np.log([start[key] for key in free]), all(map(is_in_cycles, free))

    def residuals(logs):
        rates = start | dict(zip(free, np.exp(logs)))
        errors = np.log([predicted(each, rates) / each.milliseconds for each in timings])
        if is_compiler:
            errors *= np.sqrt(2 / (1 + np.hypot(1, errors / OUTLIER)))
        return np.array([*errors, *(1 if is_compiler else PULL) * (logs - origin)])

    # More bits are never faster.
    logs, floors = origin, [0 if key[0].startswith("*") else -np.inf for key in free]
    for _ in range(25):
        here = residuals(logs)
        slopes = [(residuals(logs + 1e-5 * step) - here) / 1e-5 for step in np.eye(len(free))]
        logs = logs - 0.5 * np.linalg.lstsq(np.transpose(slopes), here)[0]
        logs = np.maximum(logs, floors)
    return start | dict(zip(free, np.exp(logs).tolist()))


def left_out(timings, start, free):
    """The estimate of each timing, by rates that never saw its family."""
    families = {each.family for each in timings}
    rates = {f: fitted([x for x in timings if x.family != f], start, free) for f in families}
    return np.array([predicted(each, rates[each.family]) for each in timings])


def is_in_cycles(key):
    return key[0] in ("NN", "TP") and key[1] != "stall"


def show_ratios(names, ratios):
    for ratio, name in sorted(zip(ratios, names)):
        if abs(ratio - 1) > 0.3:
            print(f"  {name}: estimated at {ratio:.2f} times")


def model_name(path):
    """A stage is named after the folder that `fit` wrote."""
    inner = (each for each in path.parents if each.name in ("stages", "vendor"))
    return next((each.parent.name for each in inner), path.stem)


def fit_to_compiler(name, results, start):
    """A cycle is a nanosecond. Each model gives one timing for NN, and one for TP."""
    timings, free = [], [*filter(is_in_cycles, start)]
    for result in results:
        graph = load(result["model"]).graph
        checker = LegalityChecker(load_target("synap"), device=name)
        (stage,), found = partition(graph, []), checker.assess_graph(graph)
        known = [node for node in stage.nodes if found[node].engine]
        amounts = amounts_of([dataclasses.replace(stage, nodes=known)], checker, start)
        path = Path(result["model"])
        family = re.sub(r"v\d.*|\d.*|-.*", "", model_name(path))
        for engine in ("NN", "TP"):
            own = {
                key: amount for key, amount in amounts.items() if key in free and key[0] == engine
            }
            cycles = result["engines"].get(engine, {"cycles": 0})["cycles"]
            # A little is added to both sides, so that an idle engine is no error.
            timings.append(Timing(family, "", own | {None: 0.005}, cycles / 1e6 + 0.005))

    actual = np.array([each.milliseconds for each in timings])
    totals = [x.reshape(-1, 2).sum(axis=1) for x in (left_out(timings, start, free), actual)]
    errors = abs(totals[0] / totals[1] - 1)
    print(
        f"{name}, NN and TP against the compiler: {np.mean(errors <= 0.3):.0%} of {len(errors)} "
        f"models within 30%, median {np.median(errors):.0%}"
    )
    show_ratios([each["model"] for each in results], totals[0] / totals[1])
    return fitted(timings, start, free)


def fit_to_boards(name, published, networks, start):
    target, timings = load_target(TARGETS[name]), []
    for precision, rows in published[name].items():
        for network, milliseconds in rows.items():
            checker = LegalityChecker(target, precision, device=name)
            model = load(networks / f"{network}.onnx")
            context = options.first_context(model.graph, checker, checker)
            stages = driver.compile_model(driver.Job(model), context).placed.stages
            amounts = amounts_of(stages, checker, start)
            timings.append(Timing(published["families"][network], precision, amounts, milliseconds))
        if precision != target.default_precision and target.name != "synap":
            start = start | _rates(f"*{precision}", macs=2.0, elements=2.0)
    free = [key for key in start if not is_in_cycles(key)]
    ratios = left_out(timings, start, free) / [each.milliseconds for each in timings]
    errors = abs(ratios - 1)
    print(
        f"{name} against {len(errors)} timings of {len({each.family for each in timings})} "
        f"families: median {np.median(errors):.0%}, worst {errors.max():.0%}"
    )
    show_ratios([f"{n} {key}" for key, rows in published[name].items() for n in rows], ratios)
    return device_of(name, fitted(timings, start, free), round(float(np.median(errors)), 2))


def as_toml(name, device):
    def inline(value):
        if isinstance(value, dict):
            pairs = (f"{key} = {inline(each)}" for key, each in value.items() if each)
            return f"{{ {', '.join(pairs)} }}"
        return json.dumps(float(f"{value:.3g}") if isinstance(value, float) else value)

    table = msgspec.to_builtins(device)
    engines, _ = table.pop("engines"), table.pop("basis")
    lines = [f"[devices.{name}]", *(f"{key} = {inline(x)}" for key, x in table.items() if x)]
    lines += (
        f"engines.{json.dumps(key) if ' ' in key else key} = {inline(x)}"
        for key, x in engines.items()
    )
    return "\n".join(lines) + "\n"


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("networks", type=Path)
    parser.add_argument("--cycles", type=Path, action="append", default=[])
    parser.add_argument("--device", action="append", choices=TARGETS)
    parser.add_argument("--write", action="store_true")
    arguments = parser.parse_args()
    published = tomllib.loads(Path(__file__).with_name("timings.toml").read_text(encoding="utf-8"))
    results = [
        json.loads(line) for path in arguments.cycles for line in path.read_text().splitlines()
    ]
    tables = defaultdict(list)
    for name in arguments.device or TARGETS:
        start = starting_rates(name)
        if own := [each for each in results if each["chip"] == name and each["compiled"]]:
            start = fit_to_compiler(name, own, start)
        if name == "SL1640":  # It has no timing in floats, so it borrows the last rate written.
            start["PPU", "mac"] = load_target("synap").devices["SL1680"].engines["PPU"].mac
        device = fit_to_boards(name, published, arguments.networks, start)
        tables[TARGETS[name].removesuffix("-htp")].append(as_toml(name, device))
    for target, devices in tables.items():
        text, path = "\n".join([MARK, *devices]), DATA / f"{target}.toml"
        if arguments.write:
            path.write_text(f"{path.read_text().partition(MARK)[0].rstrip()}\n\n{text}")
        else:
            print(text)


if __name__ == "__main__":
    main()
