"""The stress run's PyTorch calls: `scan` against the loop, and `enable` against stock layers."""

import copy
import random
from unittest import mock

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import recurra.torch
from guards import Guard
from random_torch_steps import RandomStep
from recurra.backends.cpu import plan
from recurra.backends.cpu.scan import launch
from scan_oracle import loop, normal, results_and_gradients

SIZES = (1, 2, 3, 5, 8, 9, 16, 17, 31, 33, 65)


def permuted(draw, tensor):
    """A leaf with the same values, and its axes in any order in memory."""
    order = draw.sample(range(tensor.ndim), tensor.ndim)
    moved = tensor.detach().permute(order).contiguous()
    return moved.permute([order.index(k) for k in range(tensor.ndim)]).requires_grad_()


def assert_close(got, expected, tolerance):
    for own, right in zip(got, expected, strict=True):
        assert own.shape == right.shape
        assert (own - right).abs().max() <= tolerance * max(right.abs().max(), 1)


def run_scan(seed, cases, counts):
    print(seed, flush=True)
    draw, guard = random.Random(seed), Guard(random.Random(seed))
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(seed)
    mixes_rows, trains = seed % 4 == 0, draw.random() < 0.6
    step = RandomStep(seed, batch := draw.randint(1, 6), mixes_rows)
    with mock.patch.object(launch, "_THREAD_CYCLES", 1), torch.set_grad_enabled(trains):
        for _ in range(cases):
            torch.set_num_threads(draw.choice([1, 1, 1, 2, 3]))
            torch.manual_seed(draw.getrandbits(32))
            rows = batch if mixes_rows else draw.choice([batch, 7])
            steps, reverse = draw.randint(1, 4), draw.random() < 0.3
            init = [permuted(draw, normal(rows, *leaf.shape[1:])) for leaf in step.init]
            xs = [permuted(draw, normal(steps, rows, *leaf.shape[2:])) for leaf in step.xs]
            for weight in step.weights.values():
                weight.detach().normal_(std=0.5)
            with torch.no_grad():
                step(init, [x[0] for x in xs])  # it makes its weights as it meets new shapes
            wrt = [*init, *xs, *step.weights.values()] * trains

            def run(function, arguments=(step, init, xs), wrt=wrt, reverse=reverse, **options):
                call = lambda: function(*arguments, reverse=reverse, **options)  # noqa: E731
                results, gradients = results_and_gradients(call, wrt)
                return results + gradients

            with guard.active():
                got = run(recurra.torch.scan, backend="cpu")
            # The step is given contiguous copies, and `rand_like` draws in the order of memory.
            dense = [[leaf.contiguous() for leaf in leaves] for leaves in (init, xs)]
            assert_close(got, run(loop, (step, *dense)), 1e-8)
            counts.update({"cases": 1, "with gradients": trains})
    counts.update({"steps": 1, "native calls": guard.calls})


def random_layer(draw):
    kind, hidden = draw.choice([nn.LSTM, nn.LSTM, nn.GRU, nn.RNN]), draw.choice(SIZES)
    options = {name: draw.random() < 0.4 for name in ("batch_first", "bidirectional")}
    if kind is nn.LSTM and hidden > 1 and draw.random() < 0.3:
        options["proj_size"] = draw.randrange(1, hidden)
    layers, bias = draw.choice([1, 1, 2, 3]), draw.random() < 0.8
    dtype = draw.choice([torch.float32, torch.float64])
    return kind(draw.choice(SIZES), hidden, layers, bias=bias, dtype=dtype, **options)


def layer_results(layer, x, state, lengths, trains):
    dtype = layer.weight_hh_l0.dtype
    x, *state = leaves = [leaf.detach().to(dtype).requires_grad_() for leaf in (x, *state)]
    if lengths:
        x = pack_padded_sequence(x, lengths, layer.batch_first, enforce_sorted=False)
    with torch.set_grad_enabled(trains):
        y, last = layer(x, tuple(state) if len(state) == 2 else next(iter(state), None))
    results = [y.data if lengths else y, *(last if isinstance(last, tuple) else [last])]
    if not trains:
        return results
    loss = sum(result.sin().sum() for result in results)
    return [*results, *torch.autograd.grad(loss, [*leaves, *layer.parameters()])]


def run_stock_layer(seed, cases, counts):
    draw, guard = random.Random(seed), Guard(random.Random(seed), checks_inputs=False)
    torch.manual_seed(seed)
    layer = random_layer(draw)
    print(seed, layer, dtype := layer.weight_hh_l0.dtype, flush=True)
    twin, depth = copy.deepcopy(layer).double(), layer.num_layers * (1 + layer.bidirectional)
    widths = [layer.proj_size or layer.hidden_size, layer.hidden_size][: 1 + (layer.mode == "LSTM")]
    with mock.patch.object(plan, "_WORK_PER_THREAD", 1):
        for _ in range(cases):
            steps, lengths, trains = draw.randint(1, 5), None, draw.random() < 0.3
            rows = draw.choice([[], *([n] for n in range(1, 14)), [101]])
            leading = [*rows, steps] if layer.batch_first else [steps, *rows]
            x = permuted(draw, torch.randn(*leading, layer.input_size, dtype=dtype))
            state = [permuted(draw, torch.randn(depth, *rows, n, dtype=dtype)) for n in widths]
            if rows and draw.random() < 0.4:
                lengths = [draw.randint(1, steps) for _ in range(rows[0])]
            call = x, state * (draw.random() < 0.6), lengths, trains
            torch.set_num_threads(draw.choice([1, 1, 1, 2, 3]))
            with recurra.torch.enable(), guard.active():
                got = layer_results(layer, *call)
            torch.set_num_threads(1)
            assert_close(got, layer_results(twin, *call), 1e-4 if dtype is torch.float32 else 1e-9)
            counts.update({"cases": 1, "with gradients": trains})
    counts.update({"layers": 1, "native calls": guard.calls})
