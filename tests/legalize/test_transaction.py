"""The transaction and the cost model, on their own."""

import pytest

from opfit.ir.graph import FLOAT32, Value
from opfit.legalize.transaction import UNBOUNDED, Cost, Pruned, Transaction


def spending(transaction, time, **more):
    return lambda: transaction.spend(time, **more) or ()


def test_an_attempt_costs_nothing_until_it_is_committed():
    transaction = Transaction()
    plan = transaction.attempt(spending(transaction, 7, macs=3), UNBOUNDED)
    assert (plan.cost, transaction.plan.cost) == (Cost(0, 7), Cost(0, 0))
    transaction.commit(plan)
    assert (transaction.plan.cost, transaction.plan.macs) == (Cost(0, 7), 3)


def test_an_inner_attempt_is_bounded_by_what_the_outer_one_has_left():
    transaction = Transaction()

    def outer():
        transaction.spend(6)
        assert transaction.attempt(spending(transaction, 3), UNBOUNDED).cost == Cost(0, 3)
        transaction.attempt(spending(transaction, 4), UNBOUNDED)

    with pytest.raises(Pruned, match="cheaper"):
        transaction.attempt(outer, Cost(0, 10))
    assert transaction.room == UNBOUNDED


def test_too_much_work_prunes_and_is_remembered():
    transaction = Transaction()
    transaction.most_macs = 5
    with pytest.raises(Pruned, match="too much work"):
        transaction.attempt(spending(transaction, 1, macs=6), UNBOUNDED)
    assert transaction.went_over_budget


def test_a_view_is_shared_only_once_its_plan_is_committed():
    transaction, x, y = Transaction(), Value(FLOAT32, (2, 3)), Value(FLOAT32, (3, 2))
    plan = transaction.attempt(lambda: transaction.add_view(x, "view", y) or [y], UNBOUNDED)
    assert transaction.views_of(x) == {}
    assert (transaction.commit(plan), transaction.views_of(x)) == ([y], {"view": y})


def test_no_time_makes_up_for_a_step_on_the_host():
    assert Cost(0, 1e30) < Cost(1, 0)
