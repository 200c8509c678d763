"""The checksums that NVIDIA publishes with cuDNN's RNN sample, at the sample's own tolerance."""

import numpy as np
import pytest

import recurra
from recurra.cells import GRU, LSTM, RNN

STEPS, LAYERS, SIZE, BATCH = 20, 2, 512, 64
# Sums of y, the final states, dx, the initial states' gradients, and the weights' gradients.
KNOWN = {
    RNN("relu"): [1.315793e6, 1.315212e5, 66.76003, 64.25050, 1.453750e9],
    RNN("tanh"): [6.319591e5, 6.319605e4, 4.501830, 4.489543, 5.012598e7],
    LSTM(): [5.749536e5, 5.774818e4, 4.365091e5, 384.2206, 11.82562, 9323.785, 4.313461e8],
    GRU(): [6.358978e5, 6.281680e4, 6.296622, 2.289960e5, 5.397419e7],
}


@pytest.mark.parametrize("backend", ["cpu", pytest.param("reference", marks=pytest.mark.slow)])
@pytest.mark.parametrize("cell", KNOWN, ids=repr)
def test_the_samples_checksums(cell, backend):
    spec = recurra.Spec(cell, SIZE, SIZE, LAYERS)
    weights = {
        name: np.full(shape, 1 / SIZE**2 if len(shape) == 2 else 1, np.float32)
        for name, shape, _ in spec.parameters.values()
    }
    x = np.ones((STEPS, BATCH, SIZE), np.float32)
    ones = tuple(np.ones((LAYERS, BATCH, SIZE), np.float32) for _ in cell.states)
    y, state, tape = recurra.train.forward(spec, weights, x, ones, backend=backend)
    dx, dstate, _ = tape.backward_data(np.ones_like(y), ones)
    dw = np.concatenate([gradient.ravel() for gradient in tape.backward_weights().values()])
    sums = [array.sum(dtype=np.float64) for array in (y, *state, dx, *dstate, dw)]
    np.testing.assert_allclose(sums, KNOWN[cell], rtol=1e-3)
