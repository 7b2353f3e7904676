"""Finding the rewrite or the pass that changed a model's outputs, and doing without it."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from opfit.ir.graph import FLOATS, Graph, Value
from opfit.legalize.trace import DEAD_ENDS
from opfit.legalize.transaction import Application
from opfit.pipeline.driver import Compiled, Job, Retry, verify_exact_passes
from opfit.pipeline.pass_manager import Build
from opfit.pipeline.passes import EQUALIZATION, LEGALIZATION, NORMALIZATION, rewrites_and_passes
from opfit.pipeline.summary import applied_names
from opfit.rewrites.base import Rewrite, Rewriter
from opfit.runtime.runner import session_of
from opfit.session import RunError
from opfit.verify.outputs import check_output
from opfit.verify.verifier import Verifier

_MAX_BLAMED = 5


def without_culprit(job: Job, retry: Retry, failed: Compiled, verifier: Verifier) -> Retry | None:
    """Where no one rewrite is to blame, the last resort is to keep only the bit-exact ones."""
    context, names = retry.context, list(applied_names(failed.build))
    known = rewrites_and_passes(context.rewrites)
    inexact = {
        name
        for name, each in known.items()
        if each.exactness in ("rounding", "conditional")
        and (isinstance(each, Rewrite) or name in names)
    }

    def passes_without(skipped: Collection[str]) -> bool:
        other = replace(context, skip=context.skip.union(skipped))
        build = Build(job.model.graph).then((*NORMALIZATION, *LEGALIZATION), other)
        return verify_exact_passes(verifier, build, [build.graph]).passed

    equalizing = [each.name for each in EQUALIZATION if each.name in names]
    if equalizing and passes_without(()):
        culprit: str | None = equalizing[-1]
    elif len(retry.blamed) < _MAX_BLAMED:
        culprit = _blame(failed.build.applications, names, passes_without, verifier.floor)
    else:
        culprit = None
    blamed = [culprit] if culprit else [name for name in names if name in inexact]
    skip = context.skip.union(blamed if culprit else inexact)
    if not blamed or skip == context.skip:
        return None
    return Retry(replace(context, skip=skip), blamed=(*retry.blamed, *blamed))


def _blame(
    applications: Sequence[Application],
    names: Sequence[str],
    passes_without: Callable[[Collection[str]], bool],
    floor: float,
) -> str | None:
    """One of `names` that is at fault, or None if the outputs differ without any of them.

    Leaving a rewrite out also drops those that it leads to, so a search by leaving out can end on
    an innocent one. It is the second resort, after each rewrite has been tried on its own.
    """
    distinct = {(a.rewrite, a.node.op, *(x.dims for x in a.node.operands)): a for a in applications}
    for application in distinct.values():
        name = application.rewrite.name
        if name in names and _is_wrong_alone(application, floor) and passes_without([name]):
            return name
    if not names or not passes_without(names):
        return None
    count = bisect_left(range(1, len(names)), True, key=lambda n: passes_without(names[:n]))
    return names[count]


def _is_wrong_alone(application: Application, floor: float) -> bool:
    rewrite, given, variant = application
    if not all(x.static and x.dtype in FLOATS for x in given.activations):
        return False
    fresh = {x: x.twin() for x in given.activations}
    node = given.with_inputs([x and fresh.get(x, x) for x in given.inputs])
    inputs = {f"x{index}": x for index, x in enumerate(fresh.values())}
    random = np.random.default_rng(0)
    feed = {name: random.standard_normal(x.shape).astype(x.dtype) for name, x in inputs.items()}

    def run(outputs: Sequence[Value]) -> dict[str, np.ndarray]:
        named = {f"y{index}": y for index, y in enumerate(outputs)}
        return session_of(Graph(inputs, named)).run(feed)

    with suppress(*DEAD_ENDS, RunError):
        expected, got = run(node.outputs), run(rewrite.apply(Rewriter(), node, variant))
        checks = (check_output(k, expected[k], got[k], floor, out_of_domain=True) for k in expected)
        return any(check.outcome == "mismatch" for check in checks)
    return False
