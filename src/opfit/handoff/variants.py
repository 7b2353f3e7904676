"""vendor/README.md for a folder of several parts: how to compile them, and how to drive them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from opfit.handoff.scripts import CMD, SH
from opfit.results.plan import PREFILL, PREPARE, Plan

_PARTS = "Each of these is compiled on its own, and has its own commands and reference tensors."
_SHARED = """Unless `opfit fit` warned otherwise, the variants have the same weights and scales. A
toolchain that shares weights between graphs can then store them once."""
_STATE = """Start each state at zero, and after each step copy these outputs to their inputs, as
`states` in ../plan.json lists them. Where one accelerator stage takes and gives a state, both have
one encoding, so the copy can be of the device's own bytes."""
_SIZES = """Take the first of `variants` in ../plan.json whose inputs have your shapes, and run its
`stages` in order."""
_PADDED = """For a shorter input take the first that is long enough. Fill the axes under
`padding.inputs` with zeros at the end, and cut those under `padding.outputs` back to your
length."""
_TILES = """The stages that `tiles` in ../plan.json lists run once for each tile. Tile i reads
`size` positions of each input from `start + i * step` on, with zeros outside the tensor. Join the
outputs along their `axis`, and cut them to the value of the tensor that `length` names."""
_DECODER = """Keep one buffer of {context} rows for each of `decoder.caches` in ../plan.json, at
first all zeros. A step takes its tokens, their `position` (the count of earlier tokens), and the
leading rows of each buffer. Write the rows that it gives into the buffer from that position on.
Where the accelerator stage itself takes the buffer and gives the rows, both have one encoding. Run
`decode` for each new token, and take the next from its logits."""
_PREFILL = """Run `prefill` on the prompt first, a step at a time, with any token as padding in the
last step and never past the context. If that step was padded, run `decode` on the prompt's last
token."""
_PREPARE = "Before all that run `prepare` once. Its outputs are inputs of every step."


def write_overview(folder: Path, plan: Plan, parts: Sequence[str]) -> None:
    """`parts` are the subfolders. With none, the README that is there gains a section."""
    readme, driving = folder / "README.md", list(_driving(plan))
    if parts:
        runs = {SH: ["sh", "{}/next.sh"], CMD: ["{}\\next.cmd"]}
        for shell, words in runs.items():
            name = f"next.{shell.suffix}"
            having = [part for part in parts if (folder / part / name).exists()]
            if lines := [shell.run(*(word.format(part) for word in words)) for part in having]:
                script = "\n".join([*shell.head, "", *lines, ""])
                (folder / name).write_text(script, "utf-8", newline=shell.newline)
        listed = "\n".join(f"- [{part}]({part}/README.md)" for part in parts)
        text = [
            "# Next step",
            _PARTS,
            listed,
        ]
        text += [_SHARED] * bool(len(plan.variants) > 1 and not plan.tiles)
        text += ["`sh next.sh` runs the commands of all."] * (folder / "next.sh").exists()
    else:
        text = [readme.read_text("utf-8").rstrip()]
    text += ["## Driving the stages", *driving] * bool(driving)
    readme.write_text("\n\n".join(text) + "\n", "utf-8", newline="\n")


def _driving(plan: Plan) -> Iterator[str]:
    names = {variant.name for variant in plan.variants}
    if plan.decoder:
        yield _DECODER.format(context=plan.decoder.context)
        yield from [_PREFILL] * (PREFILL in names) + [_PREPARE] * (PREPARE in names)
    elif plan.variants:
        yield from [_SIZES] + [_PADDED] * bool(plan.padding)
    yield from [_TILES] * bool(plan.tiles) + [_STATE] * bool(plan.states)
