"""The stock cells against PyTorch's gradients and cuDNN's published sums."""

import numpy as np
import pytest
import torch

import recurra.train
from gradients import assert_all_close, random_problem
from recurra import Spec, cells

STOCK = [
    (cells.RNN(), torch.nn.RNN, {}),
    (cells.RNN("relu"), torch.nn.RNN, {"nonlinearity": "relu"}),
    (cells.LSTM(), torch.nn.LSTM, {}),
    (cells.LSTM(proj_size=7), torch.nn.LSTM, {"proj_size": 7}),
    (cells.GRU(), torch.nn.GRU, {}),
]
# Sums of y, final h, dx, initial dh, all weights' gradients, final c and initial dc, as NVIDIA's
# RNN sample prints them. Its own tolerance is 1e-3.
CUDNN = {
    cells.RNN("relu"): [1.315793e6, 1.315212e5, 66.76003, 64.25050, 1.453750e9],
    cells.RNN(): [6.319591e5, 6.319605e4, 4.501830, 4.489543, 5.012598e7],
    cells.LSTM(): [5.749536e5, 5.774818e4, 384.2206, 11.82562, 4.313461e8, 4.365091e5, 9323.785],
    cells.GRU(): [6.358978e5, 6.281680e4, 6.296622, 2.289960e5, 5.397419e7],
}


def torch_gradients(module, problem):
    leaves = {
        name: torch.tensor(array, dtype=torch.float64, requires_grad=True)
        for name, array in problem.arrays.items()
    }
    state = tuple(leaf for name, leaf in leaves.items() if name.startswith("state:"))
    x = torch.nn.utils.rnn.pack_padded_sequence(leaves["x"], problem.lengths, enforce_sorted=False)
    weights = {name: leaves[name] for name in problem.spec.parameters}
    y, final = torch.func.functional_call(module, weights, (x, state if state[1:] else state[0]))
    results = [torch.nn.utils.rnn.pad_packed_sequence(y)[0], *(final if state[1:] else [final])]
    seeds = [torch.tensor(gradient) for gradient in (problem.dy, *problem.dstate)]
    gradients = torch.autograd.grad(results, list(leaves.values()), seeds)
    return {name: gradient.numpy() for name, gradient in zip(leaves, gradients, strict=True)}


@pytest.mark.parametrize(("cell", "stock", "options"), STOCK, ids=lambda value: None)
@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [("float32", 1e-5), pytest.param("float64", 1e-12, marks=pytest.mark.slow)],
)
def test_gradients_match_pytorch(cell, stock, options, dtype, tolerance, backend):
    width = 2 * options.get("proj_size", 19)
    spec = Spec(cell, width, 19, 2, direction="bidirectional", dtype=dtype)
    problem = random_problem(spec, 9, 7, lengths=[3, 9, 1, 9, 4, 7, 2])
    module = stock(width, 19, 2, bidirectional=True, dtype=torch.float64, **options)
    assert_all_close(problem.gradients(backend), torch_gradients(module, problem), tolerance)


@pytest.mark.parametrize("cell", CUDNN, ids=repr)
def test_cudnn_known_answers(cell, backend):
    spec = Spec(cell, 512, 512, 2)
    weights = {
        name: np.full(shape, 1 if name.startswith("bias") else 512**-2, np.float32)
        for name, shape, _ in spec.parameters.values()
    }
    ones = np.ones((20, 64, 512), np.float32)
    state = (ones[:2],) * len(cell.states)
    y, final, tape = recurra.train.forward(spec, weights, ones, state, backend=backend)
    dx, dstate, _ = tape.backward_data(ones, state)
    dweights = np.concatenate([gradient.ravel() for gradient in tape.backward_weights().values()])
    arrays = [y, final[0], dx, dstate[0], dweights, *final[1:], *dstate[1:]]
    np.testing.assert_allclose([a.sum(dtype=np.float64) for a in arrays], CUDNN[cell], rtol=1e-3)
