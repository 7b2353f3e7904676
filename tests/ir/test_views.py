"""The algebra of Reshapes and Transposes, against numpy."""

from random import Random

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from random_graphs import Grower

from opfit.ir.graph import INT64, Value
from opfit.ir.views import trace
from opfit.legalize.routes import routes


def followed(data, steps):
    for op, argument in steps:
        data = data.reshape(argument) if op == "Reshape" else data.transpose(argument)
    return data


@given(st.integers(0, 2**32))
def test_every_route_gives_what_the_chain_gave_and_the_inverse_leads_back(seed):
    random = Random(seed)
    grower = Grower(random)
    x = Value(INT64, [random.choice([1, 2, 3, 4, 6]) for _ in range(random.randint(1, 6))])
    arrays = {x: np.arange(x.size).reshape(x.shape)}
    for _ in range(random.randint(1, 5)):
        y = random.choice([grower.transpose, grower.reshape])(x, None)
        arrays[y] = followed(arrays[x], [(y.producer.op, *y.producer.attrs.values())])
        x = y
    source, view = trace(x)
    for steps in routes(source.shape, view):
        np.testing.assert_array_equal(followed(arrays[source], steps), arrays[x], strict=True)
    back = view.inverse(source.shape).plain_steps(x.shape)
    np.testing.assert_array_equal(followed(arrays[x], back), arrays[source], strict=True)
