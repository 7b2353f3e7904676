"""Holding one node against one rule."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from opfit.ir.graph import Node
from opfit.results.placement import Verdict
from opfit.results.targets import Basis
from opfit.targets.properties.reading import OPEN, Live, Open, Reader
from opfit.targets.schema import Conditions, Rule, Scalar, Target
from opfit.targets.vocabulary import EVIDENCE
from opfit.targets.wording import sentence, show

NOT_PINNED = "a shape that is not pinned"


class Violation(Struct, frozen=True):
    """A rule that a node breaks, or that it may break once its shapes are known."""

    code: str
    """The property that the rule limits, or one of the fixed codes in docs/commands.md."""
    limit: Hashable
    """Tells the rules with one code apart. Operators that share a rule share this too."""
    rule: str
    seen: str
    verdict: Verdict
    source: str
    basis: Basis
    engine: str | None = None
    leave: bool = False


class Condition:
    """The `when` of a rule, an operator or a defect."""

    def __init__(self, when: Conditions, readers: Mapping[str, Reader]) -> None:
        self._tests = [
            (readers[name], frozenset(wanted if isinstance(wanted, tuple) else [wanted]))
            for name, wanted in when.items()
        ]

    def holds(self, node: Node) -> bool | None:
        """None where that hangs on an open shape."""
        answer: bool | None = True
        for read, wanted in self._tests:
            try:
                value = read(node)
            except Open:
                value = OPEN
            except Live:
                return False
            others = set(value if isinstance(value, tuple) else [value]) - wanted
            if others - {OPEN}:
                return False
            if others:
                answer = None
        return answer


class Check:
    """A rule, ready to be applied many times."""

    def __init__(self, rule: Rule, target: Target, readers: Mapping[str, Reader]) -> None:
        self._rule = rule
        self._read = readers[rule.property]
        self._when = Condition(rule.when, readers)
        self._readers = readers
        self._source = str(target.sources[rule.source])

    @cached_property
    def _identity(self) -> tuple[str, Hashable, str]:
        rule = self._rule
        return rule.property, repr(replace(rule, only=(), exempt=())), sentence(rule)

    def violation(self, node: Node) -> Violation | None:
        applies = self._when.holds(node)
        if applies is False:
            return None
        seen = self._offending(node)
        if seen is None:
            return None
        rule = self._rule
        if applies is None or seen == NOT_PINNED:
            if rule.verdict in ("slow", "risky"):  # The node runs, whatever its shapes are.
                return None
            return Violation(*self._identity, NOT_PINNED, "unknown", self._source, rule.basis)
        return Violation(
            *self._identity, seen, rule.verdict, self._source, rule.basis, rule.engine, rule.leave
        )

    def _offending(self, node: Node) -> str | None:
        """The values that the rule does not admit, as text."""
        try:
            value = self._read(node)
        except Open:
            return NOT_PINNED
        except Live:
            return "computed at run time"
        if value is None:
            return None
        values = value if isinstance(value, tuple) else (value,)
        admits = self._rule.admits
        if wrong := tuple(each for each in values if each != OPEN and not admits(each)):
            return self._with_evidence(node, wrong)
        return NOT_PINNED if OPEN in values else None

    def _with_evidence(self, node: Node, wrong: tuple[Scalar, ...]) -> str:
        name = EVIDENCE.get(self._rule.property)
        value = self._readers[name](node) if name else None
        if value is None or value == ():
            return show(wrong)
        text = f"[{', '.join(map(show, value))}]" if isinstance(value, tuple) else show(value)
        return f"{name} {text}" if isinstance(wrong[0], bool) else f"{show(wrong)} ({name} {text})"
