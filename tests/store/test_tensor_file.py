"""Our safetensors bytes beside the library's."""

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from vllm_calib.store.tensor_file import arrays_in, pieces_of


@pytest.mark.parametrize("size", [1, 24, 1 << 20])
def test_the_bytes_are_the_librarys_both_ways(size):
    rng = np.random.default_rng(0)
    kinds = ml_dtypes.bfloat16, np.float32, np.int64, np.float16, np.float64
    arrays = {
        f"site.{len(kinds) - index}.{len(shape)}": (9 * rng.normal(size=shape)).astype(kind)
        for index, kind in enumerate(kinds)
        for shape in [(7,), (3, 5), (2, 0, 4)]
    }
    theirs = safetensors.numpy.save(arrays)
    arrays["site.1.2"] = np.asfortranarray(arrays["site.1.2"])
    arrays["site.3.1"] = arrays["site.3.1"].repeat(2)[::2]
    pieces = list(pieces_of(arrays, size))
    assert b"".join(pieces) == theirs and all(pieces)
    found = arrays_in(bytearray(theirs))
    assert list(found) == sorted(arrays)
    for key, array in found.items():
        assert array.dtype == arrays[key].dtype and array.flags.aligned and array.flags.writeable
        np.testing.assert_array_equal(array, arrays[key])
