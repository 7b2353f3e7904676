"""Writing vendor/: the vendor's own files, the commands to run, and outputs to compare with."""

from __future__ import annotations

import importlib
from collections.abc import Sequence

import numpy as np

from opfit.handoff.package import Feeds, Instructions, Package
from opfit.runtime.runner import Runner
from opfit.samples.writing import write_npz
from opfit.session import RunError

_NO_VENDOR = "Give the accelerator stages in {}/stages/ to the vendor's compiler."
_COMPARING = """## Comparing a board's results

reference/inputs.npz is one input. outputs.npz has what each stage gives for it in float, and
outputs.q.npz, where there is one, the same in the emulation of the target's arithmetic. To find the
first layer that departs, dump tensors on the board into a folder DUMP, and run:

```sh
opfit run .. --inputs reference/inputs.npz --compare DUMP
```"""


def write_handoff(package: Package, computed: Feeds) -> Sequence[str]:
    """`computed` is what the float stages make of the reference input. Gives any warnings."""
    checker = package.checker
    has_references = _write_references(package, computed)
    instructions = Instructions(_NO_VENDOR.format(package.root))
    if checker.target.handoff:
        vendor = importlib.import_module(f"opfit.handoff.{checker.target.handoff}")
        instructions = vendor.write(package)
    readme = ["# Next step", "", instructions.text]
    readme += [line for warning in instructions.warnings for line in ("", f"**{warning}**")]
    if commands := instructions.commands:
        script = package.write_script("next.sh", commands)
        readme += ["", f"Run `sh {script}`, or paste this here:", "", "```sh", *commands, "```"]
    package.write_lines(
        "README.md", readme + ["", _COMPARING] * (has_references and not package.name)
    )
    return instructions.warnings


def _write_references(package: Package, computed: Feeds) -> bool:
    if (feeds := package.reference) is None:
        return False
    whole = package.stages[0].whole
    names = [name for stage in package.stages for name in stage.graph.outputs]
    runs = {} if computed else {"outputs": package.files}
    if package.quantized:
        twins = package.quantized.files
        runs["outputs.q"] = [twins.get(index, file) for index, file in enumerate(package.files)]
    try:
        found = {key: Runner(whole).run(files, [feeds], names)[0] for key, files in runs.items()}
    except RunError:  # An operator that onnxruntime lacks: verification has said so.
        return False
    known = {"inputs": {name: feeds[name] for name in whole.inputs}, "outputs": computed}
    for key, tensors in (known | found).items():
        arrays = {name: x for name, x in tensors.items() if isinstance(x, np.ndarray)}
        write_npz(package.path(f"reference/{key}.npz"), arrays)
    return True
