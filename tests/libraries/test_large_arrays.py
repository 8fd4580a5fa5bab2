"""Large arrays are digested in the pass that stores them."""

import numpy as np
import pytest

from stepwell.fingerprint.files import digest_file
from stepwell.store.encoding.packer import Packer, unpack

BASE = np.arange(400 * 500, dtype=float).reshape(400, 500)
BASE[3, 4] = np.nan


def changed(position, value):
    array = BASE.copy()
    array[position] = value
    return array


def packed(array, folder, open_formats=True):
    value = Packer("/project", folder, lambda _: None, open_formats=open_formats).pack(array)
    assert digest_file(folder / value.object) == value.object
    back = unpack(value, folder.joinpath, repr)
    assert (back.dtype, back.shape, back.tobytes()) == (array.dtype, array.shape, array.tobytes())
    return value


@pytest.mark.parametrize(
    "equal",
    [np.asfortranarray(BASE), np.repeat(BASE, 2, axis=1)[:, ::2], changed((3, 4), -np.nan)],
)
def test_how_an_array_lies_in_memory_does_not_count(tmp_path, equal):
    assert packed(equal, tmp_path).digest == packed(BASE, tmp_path).digest


def test_a_literal_argument_has_the_digest_of_a_result(tmp_path):
    assert packed(BASE, tmp_path, open_formats=False).digest == packed(BASE, tmp_path).digest


def test_whatever_a_step_could_tell_counts(tmp_path):
    others = [changed((-1, -1), 0), changed((0, 0), -0.0), BASE.reshape(500, 400), BASE.T]
    others += [BASE.view("int64"), BASE.view("M8[s]"), BASE.view("M8[ms]"), BASE.astype(">f8")]
    others += [BASE.view("longlong"), BASE.astype("longdouble")]
    digests = [packed(array, tmp_path).digest for array in (BASE, *others)]
    assert len(set(digests)) == len(digests)
