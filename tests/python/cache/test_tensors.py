"""Results are of the kind that came in."""

import ml_dtypes
import numpy as np
import pytest
import torch
from support import assert_close, assert_equal, attend, draw

import attnd

KINDS = {
    "numpy-f32": lambda array: array,
    "numpy-f16": lambda array: array.astype(np.float16),
    "numpy-bf16": lambda array: array.astype(ml_dtypes.bfloat16),
    "numpy-fortran": np.asfortranarray,
    "numpy-reversed": lambda array: array[::-1].copy()[::-1],
    "numpy-read-only": lambda array: np.frombuffer(array.tobytes(), np.float32).reshape(array.shape),
    "torch-f32": torch.tensor,
    "torch-f16": lambda array: torch.tensor(array).half(),
    "torch-bf16": lambda array: torch.tensor(array).bfloat16(),
    "torch-strided": lambda array: torch.tensor(array).bfloat16().repeat_interleave(2, dim=2)[..., ::2],
    "torch-with-grad": lambda array: torch.tensor(array, requires_grad=True),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_tensor(cache, kind):
    arrays = draw(0, 9)
    q, k, v = map(KINDS[kind], arrays)
    out, k_rd, v_rd, lse = cache.append_attend([attnd.Row(1, tokens=9)], q, k, v, return_lse=True)
    read, _ = cache.read(1, like=k)
    assert {(type(tensor), tensor.dtype) for tensor in (out, k_rd, v_rd, read)} == {(type(q), q.dtype)}
    assert (type(lse), lse.shape, lse.itemsize) == (type(q), (9, 4), 4)
    assert_close(out, attend(*arrays)[0])
    assert_close(k_rd, arrays[1], 1e-6)
    out[:] = 0  # they are the caller's to change
    assert_equal(read, k_rd)


@pytest.mark.parametrize("dtype", ["bf16", "bfloat16", torch.bfloat16, ml_dtypes.bfloat16])
def test_output_dtype_has_several_spellings(cache, dtype):
    assert cache.append_attend([1], *draw(0, 1), output_dtype=dtype).out.dtype == ml_dtypes.bfloat16
    assert cache.read(1, output_dtype=dtype, like=torch.zeros(1))[0].dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda k: k.astype(np.float64), "k.dtype is float64"),
        (lambda k: k.astype(">f4"), "k.dtype is >f4"),
        (lambda k: k.astype(np.float16), "k.dtype is f16"),
        (lambda k: k[0], r"k.shape is \(2, 64\)"),
        (lambda k: k[:, :1], r"k.shape\[1\] is 1"),
        (lambda k: k.tolist(), "k is a list"),
        (torch.tensor, "q is a NumPy array, k is on cpu"),
        (lambda k: None, "only one of k and v"),
    ],
)
def test_a_bad_tensor_is_named(cache, change, cause):
    q, k, v = draw(0, 1)
    with pytest.raises(attnd.Malformed, match=cause):
        cache.append_attend([1], q, change(k), v)
