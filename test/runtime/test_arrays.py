"""Describing arrays, and the types that get compiled for them."""

import weakref

import ml_dtypes
import numpy as np
import pytest

from nvdsl import arrays
from nvdsl.core import dtypes
from nvdsl.core.errors import ArgumentError
from nvdsl.core.program import ArrayType
from nvdsl.runtime.host.signature import Signature
from nvdsl.runtime.libraries import torch_layouts


class Foreign:
    """An array of some library that speaks only DLPack."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class OldForeign(Foreign):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


def argument(value, dynamic=False):
    return Signature(lambda a: None, dynamic, dtypes.i32).read([value])[0][0]


@pytest.mark.parametrize("wrap", [np.asarray, Foreign, OldForeign])
def test_describe(wrap):
    whole = np.zeros((4, 6), np.float16)
    found = arrays.describe(wrap(whole[1:, ::-2]))
    assert found[:5] == (dtypes.f16, (3, 3), (6, -2), whole.ctypes.data + 22, None)
    assert found.span == (whole.ctypes.data + 14, whole.ctypes.data + 48)
    assert found.writable


@pytest.mark.parametrize("wrap", [np.asarray, Foreign])
def test_read_only_arrays_say_so(wrap):
    assert not arrays.describe(wrap(np.broadcast_to(np.zeros(3), (2, 3)))).writable


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (np.zeros(3, np.complex64), "complex64"),
        (np.zeros(3, ">f4"), ">f4"),
        (np.zeros(3, "i1,f4")["f1"], r"strides of \(5,\) bytes"),
        (np.ma.zeros(3), "masked"),
        ("text", "a is a str"),
        (2**63, "64 signed bits"),
    ],
)
def test_refusals(value, message):
    with pytest.raises(ArgumentError, match=message):
        argument(value)


def test_torch_tensors():
    torch = pytest.importorskip("torch")
    tensor = torch.zeros(4, 6, dtype=torch.bfloat16)
    expected = (dtypes.bf16, (6, 3), (1, 6), tensor.data_ptr() + 12, None)
    assert arrays.describe(tensor[1:].T)[:5] == expected
    assert arrays.describe(Foreign(tensor[1:].T))[:5] == expected
    assert arrays.empty_like(tensor, (2,), dtypes.e4m3).dtype == torch.float8_e4m3fn
    assert arrays.empty_like(tensor, (2,), dtypes.bool_).dtype == torch.bool
    for bad, message in ((tensor.to("meta"), "meta"), (tensor.to_sparse(), "not a dense")):
        with pytest.raises(ArgumentError, match=message):
            arrays.describe(bad)


@pytest.mark.parametrize("kind", ["tensor", "parameter", "subclass"])
def test_a_tensor_changed_in_place_no_longer_matches(kind):
    torch = pytest.importorskip("torch")
    wrap = {
        "tensor": lambda x: x,
        "parameter": torch.nn.Parameter,
        "subclass": lambda x: x.as_subclass(type("Own", (torch.Tensor,), {})),
    }[kind]
    whole = torch.zeros(4, 4, dtype=torch.bfloat16)
    views = [whole, whole[:2], whole[2:], whole[::2], whole.T, whole.view(torch.float16), whole[0]]
    changing = wrap(whole.clone())
    assert torch_layouts.is_recognisable(type(changing)) == (kind != "subclass")
    exact, loose = (torch_layouts.matcher([changing], [static]) for static in (True, False))
    found = []
    for view in views:
        changing.data = view
        found.append((bool(exact(changing)), bool(loose(changing))))
    assert found == [(True, True), *[(False, True)] * 4, (False, False), (False, False)]


def test_odd_tensors_match_nothing_and_a_matcher_keeps_no_tensor():
    torch = pytest.importorskip("torch")
    tensor = torch.zeros(4, 4)
    matches = torch_layouts.matcher([tensor], [False])
    assert not matches(tensor._neg_view()) and not matches(tensor.to_sparse())
    alive = weakref.ref(tensor)
    del tensor
    assert alive() is None


def test_empty_like():
    made = arrays.empty_like(np.zeros((2, 3), np.float32).T, dtype=dtypes.bf16)
    assert (made.shape, made.dtype, made.flags.c_contiguous) == ((3, 2), ml_dtypes.bfloat16, True)


def test_overlap_is_by_element():
    a = np.zeros((4, 8), np.float32)
    assert arrays.overlap(a[:, :5], a[:, 4:])
    assert arrays.overlap(a[::-1], a.view(np.uint8)[3, 31:])
    assert not arrays.overlap(a[:, :4], a[:, 4:])
    assert not arrays.overlap(a, a[:0])
    assert not arrays.overlap(a, a.copy())


MATRIX = np.zeros((4, 8), np.float32)


@pytest.mark.parametrize(
    ("array", "dynamic", "shape", "strides"),
    [
        (MATRIX, False, (4, 8), None),
        (MATRIX.T, False, (8, 4), (1, 8)),
        (MATRIX[:1, :4], False, (1, 4), None),
        (MATRIX, {"a": 0}, (None, 8), None),
        (MATRIX, {"a": -1}, (4, None), (None, 1)),
        (MATRIX[:, :4], {"a": [0]}, (None, 4), (None, 1)),
        (MATRIX.T, True, (None, None), (1, None)),
        (MATRIX[:, ::2], ["a"], (None, None), (None, None)),
        (MATRIX[:1], True, (None, None), (None, 1)),
        (MATRIX[:1].T, True, (None, None), (1, None)),
    ],
)
def test_array_types(array, dynamic, shape, strides):
    assert argument(array, dynamic).type == ArrayType(dtypes.f32, shape, strides)


def test_scalar_types():
    values = [1, 2**31, 1.0, True, np.uint8(1), np.float64(1), ml_dtypes.bfloat16(1), None]
    names = ["i32", "i64", "f32", "bool", "u8", "f64", "bf16", "None"]
    assert [str(argument(value).type) for value in values] == names


def test_indices_widen_when_needed():
    small = np.zeros(1, np.int8)
    far = np.lib.stride_tricks.as_strided(small, (2,), (2**31,))
    values = [small, 2**31 - 1, np.int64(5), far, np.broadcast_to(small, (2**31,)), 2**31]
    assert [argument(value).needs_wide_index for value in values] == [False] * 3 + [True] * 3


def test_dynamic_is_checked():
    with pytest.raises(ArgumentError, match="dynamic names 'b'"):
        argument(MATRIX, ["b"])
    with pytest.raises(ArgumentError, match="axis 2 of a, which has 2 axes"):
        argument(MATRIX, {"a": 2})
