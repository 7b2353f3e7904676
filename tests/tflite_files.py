"""Building TFLite files through LiteRT's own schema, and running them in its kernels."""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

_TABLES = {
    **dict.fromkeys(("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D"), "Pool2D"),
    **dict.fromkeys(("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD"), "Reducer"),
    **dict.fromkeys(("REDUCE_ALL", "REDUCE_ANY"), "Reducer"),
    "L2_NORMALIZATION": "L2Norm",
    "UNIDIRECTIONAL_SEQUENCE_RNN": "SequenceRNN",
}
_OPTIONS = {name.lower(): name for name in vars(schema.BuiltinOptions)}
_random = np.random.default_rng(0)
_START = _random.bit_generator.state


def weights(*shape):
    return (_random.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))).astype("float32")


def _filled(table, fields):
    by_plain = {name.lower(): name for name in vars(table)}
    for name, value in fields.items():
        setattr(table, by_plain[name.replace("_", "")], value)
    return table


class File:
    def __init__(self):
        _random.bit_generator.state = _START  # No file hangs on those made before it.
        self.model = _filled(schema.ModelT(), {"version": 3, "buffers": [schema.BufferT()]})
        self.model.operatorCodes, self.model.subgraphs, self.model.signatureDefs = [], [], []

    def graph(self):
        return Subgraph(self)

    def signature(self, key, graph, inputs):
        entries = [
            _filled(schema.TensorMapT(), {"name": name.encode(), "tensor_index": x.index})
            for name, x in inputs.items()
        ]
        fields = {"signature_key": key, "subgraph_index": graph.index, "inputs": entries}
        self.model.signatureDefs.append(_filled(schema.SignatureDefT(), fields | {"outputs": []}))

    def save(self, folder, name="model.tflite"):
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        (folder / name).write_bytes(builder.Output())
        return folder / name


class Tensor:
    def __init__(self, index, table):
        self.index, self.table = index, table


class Subgraph:
    """An operator's inputs are tensors, arrays, None, or Python numbers and lists as int32."""

    def __init__(self, file=None):
        self.file = file or File()
        empty = {"tensors": [], "inputs": [], "outputs": [], "operators": []}
        self.table, self.index = _filled(schema.SubGraphT(), empty), len(self.file.model.subgraphs)
        self.file.model.subgraphs.append(self.table)

    def tensor(self, shape=(), dtype="float32", q=None, data=None, name=None, **fields):
        """`q` is a scale and a zero point, and for vectors of those their axis."""
        table, buffers = schema.TensorT(), self.file.model.buffers
        table.shape, table.type = list(shape), getattr(schema.TensorType, str(dtype).upper())
        table.name = name or f"t{self.index}_{len(self.table.tensors)}"
        if data is not None:
            table.buffer = len(buffers)
            buffers.append(_filled(schema.BufferT(), {"data": np.ravel(data).view("uint8")}))
        if q:
            scale, zero_point, axis = (*q, 0)[:3]
            table.quantization = given = schema.QuantizationParametersT()
            given.scale, given.quantizedDimension = np.ravel(scale).astype("float32"), axis
            given.zeroPoint = np.resize(zero_point, given.scale.size).astype("int64")
        self.table.tensors.append(_filled(table, fields))
        return Tensor(len(self.table.tensors) - 1, table)

    def input(self, *shape, **fields):
        self.table.inputs.append((x := self.tensor(shape, **fields)).index)
        return x

    def constant(self, data, **fields):
        data = data if isinstance(data, np.ndarray | np.generic) else np.array(data, "int32")
        return self.tensor(data.shape, data.dtype, data=data, **fields)

    def op(self, op, *inputs, out=None, custom=None, **options):
        """`out` has the fields of the output, or is a list of those."""
        codes = self.file.model.operatorCodes
        number = getattr(schema.BuiltinOperator, "CUSTOM" if custom is not None else op)
        code = {"builtin_code": number, "deprecated_builtin_code": min(number, 127)}
        code["version"] = 2 if op == "BROADCAST_TO" else 1
        codes.append(_filled(schema.OperatorCodeT(), code))
        table = _filled(schema.OperatorT(), {"opcode_index": len(codes) - 1})
        given = (x if x is None or isinstance(x, Tensor) else self.constant(x) for x in inputs)
        table.inputs = [x.index if x else -1 for x in given]
        outputs = [self.tensor(**y) for y in (out if isinstance(out, list) else [out or {}])]
        table.outputs = [y.index for y in outputs]
        if custom is not None:
            codes[-1].customCode, table.customOptions = op, list(custom)
        elif name := _OPTIONS.get(f"{_TABLES.get(op, op).replace('_', '').lower()}options"):
            table.builtinOptionsType = getattr(schema.BuiltinOptions, name)
            table.builtinOptions = _filled(getattr(schema, f"{name}T")(), options)
        self.table.operators.append(table)
        return outputs if isinstance(out, list) else outputs[0]

    def conv(self, x, *kernel, stride=1, out=None, **options):
        steps = {"stride_h": stride, "stride_w": stride}
        return self.op(
            "CONV_2D", x, weights(*kernel), weights(kernel[0]), out=out, **steps | options
        )

    def outputs(self, *tensors):
        self.table.outputs = [y.index for y in tensors]
        return self

    def save(self, folder, *outputs):
        return self.outputs(*outputs).file.save(folder)


class LiteRt:
    """The file as it is, with none of opfit's code."""

    def __init__(self, path, kernels="BUILTIN_WITHOUT_DEFAULT_DELEGATES"):
        self._it = Interpreter(str(path), experimental_op_resolver_type=OpResolverType[kernels])
        self._it.allocate_tensors()

    def inputs(self, seed=0):
        random, found = np.random.default_rng(seed), {}
        for x in self._it.get_input_details():
            is_code = np.dtype(x["dtype"]).itemsize == 1
            data = (
                random.integers(0, 256, x["shape"]) if is_code else random.normal(size=x["shape"])
            )
            found[x["name"]] = np.asarray(data).astype(x["dtype"])
        return found

    def run(self, feeds):
        for x in self._it.get_input_details():
            self._it.set_tensor(x["index"], feeds[x["name"]])
        self._it.invoke()
        return {y["name"]: self._it.get_tensor(y["index"]) for y in self._it.get_output_details()}


def quantized_network(g, dtype="int8", shape=(1, 8, 8, 3)):
    """Two convolutions, a mean pool and a classifier, with codes at both ends."""
    offset = 128 * (dtype == "uint8")

    def codes(scale, zero_point, name=None):
        return {"dtype": dtype, "q": (scale, zero_point + offset), "name": name}

    def layer(op, x, x_scale, kernel, axis, out, **options):
        count = kernel[axis] if op != "FULLY_CONNECTED" and not offset else 1
        scale = _random.uniform(0.5, 1, count) / 64 / np.sqrt(np.prod(kernel) / kernel[axis])
        data = (_random.integers(-127, 128, kernel) + offset).astype(dtype)
        bias = _random.integers(-999, 999, kernel[axis]).astype("int32")
        given = g.constant(data, q=(scale, offset, axis)), g.constant(bias, q=(scale * x_scale, 0))
        return g.op(op, x, *given, out=out, **options)

    steps = {"stride_h": 1, "stride_w": 1}
    x = g.input(*shape, **codes(1 / 255, -128, "image"))
    relu6 = steps | {"fused_activation_function": 3}
    x = layer("CONV_2D", x, 1 / 255, (8, 3, 3, shape[3]), 0, codes(2 / 255, -128, "first"), **relu6)
    x = layer("DEPTHWISE_CONV_2D", x, 2 / 255, (1, 3, 3, 8), 3, codes(0.02, 3), **steps)
    pool = {"stride_h": 2, "stride_w": 2, "filter_height": 2, "filter_width": 2}
    x = g.op("AVERAGE_POOL_2D", x, out=codes(0.02, 3), **pool)
    x = g.op("RESHAPE", x, [1, -1], out=codes(0.02, 3))
    inputs = shape[1] * shape[2] * 2
    return layer("FULLY_CONNECTED", x, 0.02, (10, inputs), 0, codes(0.015, -5, "logits"))
