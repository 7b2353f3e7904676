"""What a target's table says of an operator in one precision, before any node is looked at."""

from __future__ import annotations

from typing import NamedTuple

from opfit.results.placement import Verdict
from opfit.results.targets import Basis, Limit
from opfit.targets.schema import PAGE, Reassignment, Target
from opfit.targets.wording import conditions, either

_STANDING = {
    "slow": "is slow or loses precision",
    "risky": "is not confirmed",
    "wrong": "gives wrong results",
    "unsupported": "is not supported",
}


class Support(NamedTuple):
    engine: str | None
    limits: list[Limit]
    """Those that every node of the operator breaks."""


def support(
    target: Target,
    key: str,
    precision: str,
    boolean: bool = False,
    reassigned: Reassignment | None = None,
) -> Support:
    """`boolean` asks about tensors of bool, which have type rows of their own."""
    operator, name = target.ops[key], target.prefix + key
    precision, limits = target.ruled_as(precision), []

    def add(text: str, verdict: Verdict, source: str = PAGE, basis: Basis = "documented") -> None:
        limits.append(Limit(f"{text}.", verdict, str(target.sources[source]), basis))

    verdict = operator.precisions.get(precision, operator.verdict)
    if verdict != "ok":
        where = f" in {precision}" if precision in operator.precisions else ""
        why = f": {operator.why}" if operator.why else ""
        add(f"{name} {_STANDING[verdict]}{where}{why}", verdict, operator.source, operator.basis)
    if operator.rows is None:
        return Support(None, limits)
    wanted = (target.bool_row or "bool") if boolean else target.precisions[precision].row
    rows = target.type_rows[reassigned.rows if reassigned else operator.rows]
    row = next((row for row in rows if row.input == (wanted or precision)), None)
    if row is None:
        add(f"{name} takes only {either(row.input for row in rows)}", "unsupported")
    elif not row.engines:
        add(f"The table names no engine for {name} on {row.input}", "risky")
    else:
        fastest = min(row.engines, key=lambda engine: target.engines[engine].slowdown)
        if target.engines[fastest].verdict == "slow":
            text = f"{name} on {row.input} runs on the slow {fastest} engine"
            if reassigned:
                add(
                    f"{text} when {conditions(reassigned.when)}",
                    "slow",
                    reassigned.source,
                    "measured",
                )
            else:
                add(text, "slow")
        return Support(fastest, limits)
    return Support(None, limits)
