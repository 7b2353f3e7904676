import msgspec
import numpy as np
import pytest
from graphs import example
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from opfit.errors import OpfitError
from opfit.quantize.calibrate.observers import Histogram
from opfit.quantize.qdq.encoding import encode_constant, encode_range
from opfit.session import Session
from opfit.targets.schemes import Format, builtin_schemes, resolve_scheme

SNPE = resolve_scheme("snpe-uint8")
INTEGER_FORMATS = sorted(
    {f for s in builtin_schemes().values() for f in (s.activations, s.weights) if not f.is_float},
    key=repr,
)
tensors = arrays(np.float32, (3, 5), elements=st.floats(-1e4, 1e4, width=32))


def ends(encoding):
    return [float(steps * encoding.scale) for steps in encoding.steps]


def test_the_worked_example_of_the_snpe_guide():
    values = np.float32([-1.8, -1, 0, 0.5])
    encoding = encode_range(SNPE.activations, values.min(), values.max())
    assert ends(encoding) == pytest.approx([-1.803922, 0.496078], abs=1e-6)
    assert encoding.scale == pytest.approx(0.009020, abs=1e-6)
    assert encoding.codes(values).tolist() == [0, 89, 200, 255]


@pytest.mark.parametrize(
    ("given_range", "expected", "zero"),
    [
        ((-5.1, 5.1), (-5.12, 5.08), 128),
        ((5, 10), (0, 10), 0),
        ((-20, -6), (-20, 0), 255),
        ((0, 0), (0, 1e-4), 0),
    ],
)
def test_the_ranges_of_the_snpe_guide(given_range, expected, zero):
    encoding = encode_range(SNPE.activations, *given_range)
    assert ends(encoding) == pytest.approx(expected, rel=1e-6)
    assert encoding.zero_point == zero


def test_symmetric_weights_have_a_scale_for_each_channel():
    weights = np.float32([[-1.28, 0.5], [0.1, 2.54]])
    full = encode_constant(SNPE.weights, weights, axis=0)
    narrow = encode_constant(resolve_scheme("synap-int8").weights, weights, axis=0)
    assert full.codes(weights).tolist() == [[-128, 50], [5, 127]]
    assert narrow.scale == pytest.approx([1.28 / 127, 0.02])


@pytest.mark.parametrize(("peak", "fraction_bits"), [(0.3, 16), (0.9, 15), (5.0, 12), (300.0, 6)])
def test_dynamic_fixed_point(peak, fraction_bits):
    encoding = encode_range(resolve_scheme("synap-int16").activations, -peak / 3, peak)
    assert (encoding.scale, encoding.zero_point) == (2.0**-fraction_bits, 0)


def test_signed_codes_are_the_unsigned_ones_less_128():
    signed, unsigned = (encode_range(Format(name), -1, 3) for name in ("int8", "uint8"))
    assert (signed.scale, signed.zero_point) == (unsigned.scale, unsigned.zero_point - 128)


@given(tensors, st.sampled_from(INTEGER_FORMATS))
def test_a_constant_is_held_to_a_step_and_zero_exactly(data, form):
    encoding = encode_constant(form, data, axis=0)
    assert (np.abs(encoding.rounded(data) - data) <= encoding.spread(encoding.scale, 2)).all()
    assert not encoding.rounded(np.zeros_like(data)).any()


@given(tensors, st.sampled_from(["int8", "uint8", "int16", "uint16"]), st.floats(0.1, 1e4))
def test_rounding_is_that_of_onnxruntime(x, name, high):
    encoding = encode_range(Format(name), -high / 3, high)
    model, _ = example(
        f"x[3,5] s[] {name} z[] | q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)"
    )
    feeds = {"x": x, "s": encoding.scale, "z": np.asarray(encoding.zero_point, name)}
    assert np.array_equal(Session(model.SerializeToString()).run(feeds)["y"], encoding.rounded(x))


@given(st.lists(tensors, min_size=1, max_size=4))
def test_a_histogram_keeps_every_value_to_a_percent(samples):
    histogram = Histogram()
    for sample in samples:
        histogram.add(sample)
    centres, counts = histogram.bins()
    values = np.sort(np.ravel(samples))
    assert (histogram.low, histogram.high) == (values[0], values[-1])
    assert np.repeat(centres, counts.astype(int)) == pytest.approx(values, rel=0.01, abs=1e-37)


def test_a_histogram_leaves_out_what_is_not_finite():
    histogram = Histogram()
    histogram.add(np.float32([-np.inf, 1, np.nan, 2]))
    assert (histogram.low, histogram.high, histogram.bins()[1].sum()) == (1, 2, 2)


def test_impossible_schemes_are_refused():
    with pytest.raises(OpfitError, match="Did you mean 'sima-int8'"):
        resolve_scheme("sima-in8")
    with pytest.raises(msgspec.ValidationError, match="needs a signed integer type"):
        msgspec.convert({"type": "uint8", "rule": "symmetric"}, Format)
