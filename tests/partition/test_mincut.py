import itertools
import random

import pytest

from opfit.partition.mincut import SINK, SOURCE, sink_side


def cost(edges, far):
    return sum(capacity for tail, head, capacity in edges if tail not in far and head in far)


@pytest.mark.parametrize("seed", range(150))
def test_the_cut_is_the_minimum_with_the_smallest_sink_side(seed):
    draw = random.Random(seed)
    count = draw.randint(3, 9)
    edges = [(*draw.sample(range(count), 2), draw.randint(0, 6)) for _ in range(3 * count)]
    inner = range(2, count)
    sides = [{SINK, *s} for n in range(count) for s in itertools.combinations(inner, n)]
    assert sink_side(count, edges) == min(sides, key=lambda far: (cost(edges, far), len(far)))


def test_a_long_path_with_many_small_outlets():
    path = [SOURCE, *range(2, 30_000)]
    edges = [(a, b, 20_000) for a, b in itertools.pairwise(path)] + [(a, SINK, 1) for a in path[1:]]
    assert sink_side(30_000, edges) == {SINK, *path[1:]}


def test_a_long_chain_is_cut_at_its_narrowest_link():
    path = [SOURCE, *range(2, 30_000), SINK]
    edges = [(a, b, 1 + abs(a - 20_000)) for a, b in itertools.pairwise(path)]
    assert sink_side(30_000, edges) == {SINK, *range(20_001, 30_000)}
