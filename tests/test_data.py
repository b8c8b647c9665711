import math

import numpy as np
import pytest
import torch

from fdefast._learning.data import read_data

T = np.array([0.0, 1.0, 3.0])


def test_every_kind_of_array_gives_the_same_data(device):
    y = np.array([1.0, math.nan, 4.0])
    tensor = torch.tensor(y, device=device, dtype=torch.float32, requires_grad=True)
    masked = np.ma.array([1, 0, 4], mask=[0, 1, 0])
    for given in (y, y[:, None], y[None, :, None], tensor, masked, [1, None, 4], y[::-1][::-1]):
        data = read_data(T, given)
        np.testing.assert_array_equal(data.y, y[None, :, None])
        assert data.as_given(data.y).shape == np.shape(given)


def test_pandas_columns_give_their_names_and_their_gaps():
    pandas = pytest.importorskip("pandas")
    table = pandas.DataFrame({" prey": pandas.array([1, None, 3], "Int64"), "fox": T})
    data = read_data(pandas.Series(T), table, inputs=pandas.Series([0, None, 6], name="rain"))
    assert data.names == ("prey", "fox") and data.input_names == ("rain",)
    assert np.isnan(data.y[0, 1, 0]) and data.inputs.ravel().tolist() == [0, 2, 6]


def test_the_data_are_a_frozen_copy():
    y = T.copy()
    data = read_data(T, y)
    y[0] = 7
    assert data.y[0, 0, 0] == 0 and not data.y.flags.writeable and not data.t.flags.writeable


def test_an_earlier_start_comes_first_with_the_first_input():
    times, inputs = read_data(T, T, inputs=[5, 6, 7], t0=-2).from_start(0)
    assert times.tolist() == [-2, 0, 1, 3] and inputs.ravel().tolist() == [5, 5, 6, 7]


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"t": [0, 1, 1]}, ValueError, "strictly increasing"),
        ({"t": [0, 1, math.nan]}, ValueError, "t must be finite"),
        ({"t": np.arange(3).astype("datetime64[s]")}, TypeError, "dates"),
        ({"y": np.ones((2, 3))}, ValueError, "for the 3 times"),
        ({"y": [1, math.inf, 2]}, ValueError, "infinity"),
        ({"y": [math.nan] * 3}, ValueError, "at least 2 values"),
        ({"y": T * 1j}, TypeError, "y must be"),
        ({"y": ["a", "b", "c"]}, TypeError, "y must be"),
        ({"inputs": [1, 2]}, ValueError, "inputs must be"),
        ({"t0": 0.5}, ValueError, "t0 must be"),
        ({"y0": [1, 2]}, ValueError, "y0 must be"),
        ({"names": ["a", "b"]}, ValueError, "names must be"),
    ],
)
def test_bad_data_are_named(options, error, words):
    with pytest.raises(error, match=words):
        read_data(**{"t": T, "y": T} | options)
