"""Rules as sentences, built from the same fields that the checker tests."""

from __future__ import annotations

from collections.abc import Iterable

from opfit.targets.schema import Conditions, Rule, Scalar
from opfit.targets.vocabulary import ATTRIBUTES, TERMS


def show(value: Scalar | tuple[Scalar, ...]) -> str:
    """A value of a property."""
    if isinstance(value, tuple):
        return ", ".join(dict.fromkeys(map(show, value)))
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:g}" if isinstance(value, float) else str(value)


def either(values: Iterable[Scalar]) -> str:
    *others, last = map(show, values)
    return f"{', '.join(others)} or {last}" if others else last


def sentence(rule: Rule) -> str:
    """As in "Each stride must be 1 or 2 when the grouping is depthwise.\""""
    phrase = TERMS[rule.property].phrase
    if isinstance(rule.equals, bool):
        text = phrase if rule.equals else phrase.replace("must", "must not")
    else:
        text = f"{phrase} must {' and '.join(_limits(rule))}"
    if rule.property not in ATTRIBUTES and "_" not in text.partition(" ")[0]:
        text = text[0].upper() + text[1:]  # An attribute's name keeps its case.
    if rule.when:
        text += f" when {conditions(rule.when)}"
    return f"{text}: {rule.why}." if rule.why else f"{text}."


def conditions(when: Conditions) -> str:
    return " and ".join(_condition(name, wanted) for name, wanted in when.items())


def _condition(name: str, wanted: Scalar | tuple[Scalar, ...]) -> str:
    phrase = TERMS[name].phrase
    if isinstance(wanted, bool):
        subject, _, predicate = phrase.partition(" must ")
        verb, _, rest = predicate.partition(" ")
        if verb == "be":
            return f"{subject} {'is' if wanted else 'is not'} {rest}"
        return f"{subject} {f'{verb}s' if wanted else f'does not {verb}'} {rest}"
    return f"{phrase} is {either(wanted if isinstance(wanted, tuple) else [wanted])}"


def _limits(rule: Rule) -> Iterable[str]:
    if rule.equals is not None:
        yield f"be {show(rule.equals)}"
    if rule.one_of:
        yield f"be {either(rule.one_of)}"
    if rule.none_of:
        yield f"not be {either(rule.none_of)}"
    if rule.at_least is not None and rule.at_most is not None:
        yield f"be from {show(rule.at_least)} to {show(rule.at_most)}"
    elif rule.at_least is not None:
        yield f"be at least {show(rule.at_least)}"
    elif rule.at_most is not None:
        yield f"be at most {show(rule.at_most)}"
