"""Writes a cell, checks and times it against a PyTorch loop, trains it, saves it and reloads it."""

import tempfile
import time

import torch
from torch import nn
from torch.nn.functional import linear

import recurra
import recurra.torch
from recurra.math import sigmoid, tanh

HIDDEN, STEPS, BATCH, UPDATES = 48, 40, 32, 600


@recurra.cell(states=("h",))
def minimal_gated_unit(p, x, h):
    """Zhou et al. 2016: one gate both resets the state and blends it with the candidate."""
    forget, candidate = p.linear("ih", x, gates=2).split(2)
    forget = sigmoid(forget + p.linear("hf", h))
    candidate = tanh(candidate + p.linear("hc", forget * h))
    return (1 - forget) * h + forget * candidate


def as_a_loop(layer, x):
    """The same equations, on the same parameters, as one would write them in PyTorch."""
    h, outputs = x.new_zeros(x.shape[1], HIDDEN), []
    for frame in linear(x, layer.weight_ih_l0, layer.bias_ih_l0):
        forget, candidate = frame.chunk(2, -1)
        forget = torch.sigmoid(forget + linear(h, layer.weight_hf_l0, layer.bias_hf_l0))
        candidate = torch.tanh(candidate + linear(forget * h, layer.weight_hc_l0, layer.bias_hc_l0))
        h = (1 - forget) * h + forget * candidate
        outputs.append(h)
    return torch.stack(outputs)


def adding_problem():
    """Each row has random numbers, of which two are marked. The answer is their sum."""
    numbers = torch.rand(STEPS, BATCH) * 2 - 1
    marks = torch.zeros(STEPS, BATCH).scatter(0, torch.rand(STEPS, BATCH).argsort(0)[:2], 1)
    return torch.stack([numbers, marks], -1), (numbers * marks).sum(0)


def gradients_and_time(layer, run):
    times = []
    for _ in range(20):
        start = time.perf_counter()
        gradients = torch.autograd.grad(run().square().mean(), list(layer.parameters()))
        times.append(time.perf_counter() - start)
    return gradients, min(times)


def main():
    torch.manual_seed(0)
    layer = recurra.torch.Recurrent(minimal_gated_unit, input_size=2, hidden_size=HIDDEN)
    print("parameters:", ", ".join(layer.state_dict()))

    x, _ = adding_problem()
    derived, fast = gradients_and_time(layer, lambda: layer(x)[0])
    expected, slow = gradients_and_time(layer, lambda: as_a_loop(layer, x))
    torch.testing.assert_close(derived, expected, rtol=1e-4, atol=1e-7)
    print(f"same gradients as the loop, in {fast * 1e3:.2f} ms against {slow * 1e3:.2f} ms")

    head = nn.Linear(HIDDEN, 1)
    optimiser = torch.optim.Adam([*layer.parameters(), *head.parameters()], lr=0.01)
    for update in range(UPDATES + 1):
        x, answer = adding_problem()
        loss = nn.functional.mse_loss(head(layer(x)[0][-1])[:, 0], answer)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        if update % 100 == 0:
            print(f"update {update:3}  loss {loss:.4f}")

    with tempfile.TemporaryDirectory() as folder:
        recurra.from_torch(layer).save(f"{folder}/adder.safetensors")
        net = recurra.load(f"{folder}/adder.safetensors")  # needs no PyTorch, nor the cell's code
    x, answer = adding_problem()
    y, _ = net(x[:, 0].numpy())
    guess = head(torch.from_numpy(y[-1])).item()
    print(f"from NumPy: the marked numbers add up to {answer[0]:.2f}; the net says {guess:.2f}")


if __name__ == "__main__":
    main()
