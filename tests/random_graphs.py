"""Random, well-formed graphs of tame values, grown one operator at a time."""

import math

import numpy as np

from opfit.ir.builder import Builder
from opfit.ir.graph import FLOAT32, Graph, Origin, Value
from opfit.ir.serialize import lowest_opset, to_proto

_UNARY = "Abs Atan Elu Erf Gelu HardSigmoid HardSwish LeakyRelu Mish Neg Relu Selu Sigmoid Sin Tanh"
_MAX_SIZE = 4000


class Grower:
    def __init__(self, random):
        self.random = random
        self.numbers = np.random.default_rng(random.getrandbits(32))
        self.b = Builder()

    def weights(self, *shape):
        return self.numbers.normal(0, 0.6, shape).astype(np.float32)

    def axis(self, x):
        return self.random.randrange(x.rank)

    def unary(self, x, _):
        return self.b.op(self.random.choice(_UNARY.split()), x)

    def binary(self, x, earlier):
        shape = [size if self.random.random() < 0.5 else 1 for size in x.shape]
        twins = [other for other in earlier if other.shape == x.shape and other is not x]
        other = self.random.choice([self.weights(*shape[self.axis(x) :]), *twins])
        op = self.random.choice(["Add", "Mul", "Sub", "Max", "Min", "PRelu"])
        return self.b.op(op, x, other)

    def where(self, x, _):
        return self.b.op("Where", self.b.op("Greater", x, 0.0), x, self.b.op("Tanh", x))

    def transpose(self, x, _):
        return self.b.op("Transpose", x, perm=self.random.sample(range(x.rank), x.rank))

    def reshape(self, x, _):
        shape, rest = [1] * self.random.randint(1, 6), x.size
        for prime in range(2, x.size + 1):
            while rest % prime == 0:
                shape[self.random.randrange(len(shape))] *= prime
                rest //= prime
        return self.b.op("Reshape", x, shape=shape)

    def slice(self, x, _):
        axis = self.axis(x)
        size, step = x.shape[axis], self.random.choice([1, 1, 2, -1])
        start = self.random.randrange(size)
        return self.b.slice(x, axis, start, size if step > 0 else -size - 1, step)

    def split(self, x, _):
        axis = self.axis(x)
        if x.shape[axis] % 2:
            return x
        halves = self.b.emit("Split", [x], {"axis": axis, "split": [x.shape[axis] // 2] * 2}, 2)
        return self.b.mul(*halves)

    def concat(self, x, _):
        return self.b.concat([x, self.b.op("Tanh", x)], self.axis(x))

    def gather(self, x, _):
        axis = self.axis(x)
        shape = self.random.choice([(), (3,), (2, 2)] if x.rank > 1 else [(3,)])
        indices = np.asarray(self.numbers.integers(-x.shape[axis], x.shape[axis], shape))
        return self.b.op("Gather", x, indices, axis=axis)

    def pad(self, x, _):
        pads = [self.random.randrange(2) * (size > 1) for size in x.shape * 2]
        return self.b.op(
            "Pad", x, pads=pads, mode=self.random.choice(["constant", "edge", "reflect"])
        )

    def expand(self, x, _):
        return self.b.op("Expand", x, shape=[2 if size == 1 else size for size in x.shape])

    def along_axis(self, x, _):
        return self.b.op(
            self.random.choice(["Softmax", "LogSoftmax", "CumSum"]), x, axis=self.axis(x)
        )

    def reduce(self, x, _):
        axes = self.random.sample(range(x.rank), self.random.randint(1, x.rank))
        keepdims = int(len(axes) == x.rank or self.random.random() < 0.5)
        op = self.random.choice(["Mean", "Sum", "Max", "Min", "L2"])
        return self.b.op(f"Reduce{op}", x, axes=axes, keepdims=keepdims)

    def norm(self, x, _):
        size = x.shape[-1]
        return self.b.op(
            "LayerNormalization", x, self.weights(size), self.weights(size), epsilon=0.1
        )

    def linear(self, x, _):
        return self.b.op("MatMul", x, self.weights(x.shape[-1], self.random.choice([2, 6, 8])))

    def attend(self, x, _):
        if x.rank < 2:
            return x
        keys = self.b.op("Transpose", x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])
        scores = self.b.op("MatMul", self.b.op("Tanh", x), self.b.op("Tanh", keys))
        return self.b.op("MatMul", self.b.op("Softmax", scores), x)

    def window(self, x, _):
        if not 3 <= x.rank <= 5:
            return x
        kernel = [self.random.randint(1, min(3, size)) for size in x.shape[2:]]
        attrs = {
            "kernel_shape": kernel,
            "strides": [self.random.randint(1, 3) for _ in kernel],
            "pads": [self.random.randrange(k // 2 + 1) for k in kernel * 2],
        }
        channels = x.shape[1]
        groups = self.random.choice([1, channels, math.gcd(channels, 2)])
        match self.random.randrange(4):
            case 0:
                w = self.weights(2 * groups, channels // groups, *kernel)
                return self.b.op("Conv", x, w, self.weights(2 * groups), group=groups, **attrs)
            case 1:
                w, attrs["pads"] = self.weights(channels, 1, *kernel), None
                return self.b.op("ConvTranspose", x, w, group=groups, **attrs)
        return self.b.op(self.random.choice(["MaxPool", "AveragePool"]), x, **attrs)

    def resize(self, x, _):
        if x.rank != 4:
            return x
        return self.b.op(
            "Resize",
            x,
            sizes=[*x.shape[:2], *(size * self.random.randint(2, 3) for size in x.shape[2:])],
            mode=self.random.choice(["nearest", "linear", "cubic"]),
            coordinate_transformation_mode=self.random.choice(["half_pixel", "align_corners"]),
        )


_STEPS = [
    step
    for name, step in vars(Grower).items()
    if name[0] != "_" and name not in ("weights", "axis")
]


def random_model(random):
    """A model of up to eight steps, and an input for it."""
    grower = Grower(random)
    shape = [random.choice([1, 1, 2, 3, 4, 6]) for _ in range(random.randint(1, 4))] + [4]
    values = [Value(FLOAT32, shape, "x")]
    for index in range(random.randint(1, 8)):
        grower.b.origin = Origin((f"step{index}",))
        grown = random.choice(_STEPS)(grower, values[-1], values)
        if grown.size <= _MAX_SIZE and grown.rank:
            values.append(grown)
    grower.b.origin = Origin(("last",))
    graph = Graph({"x": values[0]}, {"y": grower.b.op("Tanh", grower.b.mul(values[-1], 0.25))})
    return to_proto(graph, lowest_opset(graph)), {"x": grower.weights(*shape)}
