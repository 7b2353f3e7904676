"""Runs operations.json in numpy, by what RadeonML_graph.h says of each operation."""

import itertools
import json

import numpy as np
import onnx


def pair(size):
    return size["h"], size["w"]


def taps(x, kernel, fill, strides, dilations, start_paddings, end_paddings, ceil_mode=False):
    """The input as each tap of a window sees it."""
    widths, counts = [], []
    axes = zip(x.shape[2:], kernel, *map(pair, (strides, dilations, start_paddings, end_paddings)))
    for size, k, stride, dilation, before, after in axes:
        steps = (size + before + after - (k - 1) * dilation - 1) / stride
        counts.append(int(np.ceil(steps) if ceil_mode else steps) + 1)
        widths.append((before, after + stride))
    x = np.pad(x, [(0, 0), (0, 0), *widths], constant_values=fill)
    for i, j in itertools.product(*map(range, kernel)):
        seen = x[..., i * dilations["h"] :: strides["h"], j * dilations["w"] :: strides["w"]]
        yield (i, j), seen[..., : counts[0], : counts[1]]


def conv(input, weights, num_groups, padding_type, **window):
    total = 0
    for (i, j), x in taps(input, weights.shape[2:], 0, **window):
        grouped = x.reshape(len(x), num_groups, -1, *x.shape[2:])
        w = weights[..., i, j].reshape(num_groups, -1, weights.shape[1])
        total = total + np.einsum("ngihw,goi->ngohw", grouped, w)
    return total.reshape(len(input), -1, *total.shape[3:])


def conv_transpose(input, weights, num_groups, strides, dilations, start_paddings, **rest):
    (n, _, height, width), (h, w) = input.shape, pair(rest["output_shape"])
    y = np.zeros((n, num_groups * weights.shape[1], 4 * h + 32, 4 * w + 32))
    grouped = input.reshape(n, num_groups, -1, height, width)
    for i, j in itertools.product(*map(range, weights.shape[2:])):
        tap = weights[..., i, j].reshape(num_groups, -1, weights.shape[1])
        part = np.einsum("ngihw,gio->ngohw", grouped, tap).reshape(n, -1, height, width)
        cells = y[..., i * dilations["h"] :: strides["h"], j * dilations["w"] :: strides["w"]]
        cells[..., :height, :width] += part
    return y[..., start_paddings["h"] :, start_paddings["w"] :][..., :h, :w]


def pool(reduce):
    def run(input, kernel_size, padding_type, **window):
        return reduce([x for _, x in taps(input, pair(kernel_size), np.nan, **window)], axis=0)

    return run


def reduction(reduce):
    return lambda input, axes, keep_dims: reduce(input, axis=tuple(axes), keepdims=keep_dims)


def batch_norm(input, mean, variance, scale, bias, epsilon):
    x = np.moveaxis(input, 1, -1)
    return np.moveaxis(scale * (x - mean) / np.sqrt(variance + epsilon) + bias, -1, 1)


def gemm(input_a, input_b, alpha, beta, transpose_a, transpose_b, input_c=0):
    a, b = input_a.T if transpose_a else input_a, input_b.T if transpose_b else input_b
    return alpha * a @ b + beta * input_c


def slice_(input, axes, starts, ends, strides):
    for axis, *bounds in zip(axes, starts, ends, strides):
        input = input.take(range(*bounds), axis)
    return input


def nearest(input, size):
    for axis, cells in enumerate(size, start=2):
        input = input.take(np.arange(cells) * input.shape[axis] // cells, axis)
    return input


def top_k(input, axis, k):
    order = np.argsort(-input, axis, kind="stable").take(range(k), axis)
    return np.take_along_axis(input, order, axis), order


def pad(input, mode, value, start_padding, end_padding):
    how = {"CONSTANT": {"constant_values": value}, "EDGE": {"mode": "edge"}}
    extra = how.get(mode.rpartition("_")[2], {"mode": "reflect"})
    return np.pad(input, [*zip(start_padding, end_padding)], **extra)


def depth_to_space(input, block_size):
    n, _, h, w = input.shape
    blocks = input.reshape(n, block_size, block_size, -1, h, w).transpose(0, 3, 4, 1, 5, 2)
    return blocks.reshape(n, -1, h * block_size, w * block_size)


def space_to_depth(input, block_size):
    n, c, h, w = (size // (block_size if axis > 1 else 1) for axis, size in enumerate(input.shape))
    blocks = input.reshape(n, c, h, block_size, w, block_size).transpose(0, 3, 5, 1, 2, 4)
    return blocks.reshape(n, -1, h, w)


def log_softmax(x):
    x = x - x.max(axis=1, keepdims=True)
    return x - np.log(np.exp(x).sum(axis=1, keepdims=True))


def elu(x, alpha):
    return np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0)))


UNARY = {
    **{
        name.upper(): getattr(np, name)
        for name in ("abs", "ceil", "cos", "exp", "floor", "sin", "sqrt", "tan", "tanh")
    },
    **{f"A{name.upper()}": getattr(np, f"arc{name}") for name in ("cos", "sin", "tan")},
    "IDENTITY": lambda x: x,
    "LOGN": np.log,
    "LOG_SOFTMAX": log_softmax,
    "NEG": np.negative,
    "POOL_2D_GLOBAL_AVG": lambda x: x.mean(axis=(2, 3), keepdims=True),
    "RECIP": lambda x: 1 / x,
    "RELU": lambda x: x.clip(0),
    "RELU6": lambda x: x.clip(0, 6),
    "RSQRT": lambda x: x**-0.5,
    "SIGMOID": lambda x: (1 + np.tanh(x / 2)) / 2,
    "SOFTMAX": lambda x: np.exp(log_softmax(x)),
    "SOFTPLUS": lambda x: np.logaddexp(x, 0),
    "SOFTSIGN": lambda x: x / (1 + abs(x)),
}
BINARY = {
    "ADD": np.add,
    "AVG": lambda a, b: (a + b) / 2,
    "DIV": np.divide,
    "MAX": np.maximum,
    "MIN": np.minimum,
    "MUL": np.multiply,
    "PARAMETRIC_RELU": lambda x, slope: np.where(x < 0, x * slope, x),
    "SUB": np.subtract,
}
REDUCTIONS = {
    "ADD": np.sum,
    "ADD_SQUARE": lambda x, **over: np.sum(x**2, **over),
    "ARGMAX": lambda x, axis, keepdims: np.argmax(x, *axis, keepdims=keepdims),
    "ARGMIN": lambda x, axis, keepdims: np.argmin(x, *axis, keepdims=keepdims),
    "AVG": np.mean,
    "L1": lambda x, **over: np.sum(abs(x), **over),
    "L2": lambda x, **over: np.sum(x**2, **over) ** 0.5,
    "LOGN_ADD": lambda x, **over: np.log(np.sum(x, **over)),
    "LOGN_ADD_EXP": lambda x, **over: np.log(np.sum(np.exp(x), **over)),
    "MAX": np.max,
    "MIN": np.min,
    "MUL": np.prod,
}
OPERATIONS = {
    **{name: lambda input, f=f: f(input) for name, f in UNARY.items()},
    **{name: lambda input1, input2, f=f: f(input1, input2) for name, f in BINARY.items()},
    **{f"REDUCE_{name}": reduction(f) for name, f in REDUCTIONS.items()},
    "BATCH_NORM": batch_norm,
    "BIAS_ADD": lambda input, bias: input + bias[:, None, None],
    "CAST": lambda input, cast_to: input.astype(cast_to.rpartition("_")[2].lower()),
    "CELU": lambda input, alpha: alpha * elu(input / alpha, 1),
    "CLIP": lambda input, min, max: input.clip(min, max),
    "CONCAT": lambda inputs, axis: np.concatenate(inputs, axis),
    "CONV_2D": conv,
    "CONV_2D_DEPTHWISE": conv,
    "CONV_2D_TRANSPOSE": conv_transpose,
    "DEPTH_TO_SPACE": depth_to_space,
    "ELU": lambda input, alpha: elu(input, alpha),
    "GEMM": gemm,
    "LEAKY_RELU": lambda input, alpha: np.where(input < 0, input * alpha, input),
    "PAD": pad,
    "POOL_2D_AVG": pool(np.nanmean),
    "POOL_2D_MAX": pool(np.nanmax),
    "POW": lambda input, pow: input**pow,
    "RESHAPE": lambda input, shape: input.reshape(shape),
    "RESIZE_2D_NEAREST": nearest,
    "SELU": lambda input, alpha, gamma: gamma * elu(input, alpha),
    "SLICE": slice_,
    "SPACE_TO_DEPTH": space_to_depth,
    "SQUEEZE": lambda input, axes: input.squeeze(tuple(axes)),
    "STACK": lambda inputs, axis: np.stack(inputs, axis),
    "THRESHOLDED_RELU": lambda input, alpha: np.where(input > alpha, input, 0),
    "TOP_K": top_k,
    "TRANSPOSE": lambda input, axes: input.transpose(axes),
    "UNSQUEEZE": lambda input, axes: np.expand_dims(input, tuple(axes)),
}


class Unknown(Exception):
    """The header does not say enough about the operation to compute it."""


def interpret(path, feeds):
    content = json.loads(path.read_text())
    model = onnx.load(path.parents[1] / content["model"])
    weights = {each.name: onnx.numpy_helper.to_array(each) for each in model.graph.initializer}
    ports = {}
    for operation in content["operations"]:
        kind, params = operation["type"].removeprefix("RML_OP_"), dict(operation["params"])
        if kind in ("CONST", "PLACEHOLDER"):
            given = feeds if kind == "PLACEHOLDER" else weights
            data = params["tensor_data"] if "tensor_data" in params else given[operation["name"]]
            data = np.asarray(data, params["tensor_info"]["dtype"].rpartition("_")[2].lower())
            result = data.astype(float) if data.dtype.kind == "f" else data
        elif kind == "PORT":
            result = ports[params["input"]][params["index"]]
        elif kind not in OPERATIONS:
            raise Unknown(kind)
        else:
            for name, value in params.items():
                if name == "inputs":
                    params[name] = [ports[each][0] for each in value]
                elif value in operation["inputs"]:
                    params[name] = ports[value][0]
            result = OPERATIONS[kind](**params)
        ports[operation["output"]] = result if isinstance(result, tuple) else (np.asarray(result),)
        assert list(ports[operation["output"]][0].shape) == operation["shape"], operation
    return {name: ports[source][0] for name, source in content["outputs"].items()}
