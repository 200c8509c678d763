"""PyTorch's own layers, a Python loop for the cell that it lacks, and Recurra inside PyTorch."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import recurra.torch
from recurra.cli.benchmark.contenders.loop import LayerNormLoop
from recurra.cli.benchmark.job import BenchmarkJob, Run
from recurra.cli.benchmark.workloads import Task

_SYMBOLS = 96


def stock(job: BenchmarkJob) -> Run:
    return _prepared(job, _peer_layer(job))


def quantized(job: BenchmarkJob) -> Run:
    layer = _loaded(job, _peer_layer(job))
    dtype = torch.qint8 if job.workload.weight_dtype == "int8" else torch.float16
    quantize: Any = torch.ao.quantization.quantize_dynamic
    with warnings.catch_warnings(action="ignore"):  # that it is deprecated
        return _timed(job, quantize(nn.Sequential(layer), {type(layer)}, dtype)[0])


def exact(job: BenchmarkJob) -> Run:
    return _prepared(job, _peer_layer(job), torch.float64)


def accelerated(job: BenchmarkJob) -> Run:
    if job.workload.stock:
        return _prepared(job, recurra.torch.accelerate(_peer_layer(job)))
    spec = job.spec
    sizes = spec.input_size, spec.hidden_size, spec.num_layers
    return _prepared(job, recurra.torch.Recurrent(spec.cell, *sizes, direction=spec.direction))


def _peer_layer(job: BenchmarkJob) -> nn.Module:
    workload = job.workload
    if not workload.stock:
        return LayerNormLoop(job)
    sizes = workload.input_size, workload.hidden_size, workload.layers
    layer = getattr(nn, workload.cell.upper())(*sizes, bidirectional=workload.bidirectional)
    assert isinstance(layer, nn.Module)
    return layer


def _prepared(job: BenchmarkJob, layer: nn.Module, dtype: torch.dtype = torch.float32) -> Run:
    return _timed(job, _loaded(job, layer.to(dtype)), dtype)


def _loaded(job: BenchmarkJob, layer: nn.Module) -> nn.Module:
    layer.load_state_dict({name: torch.tensor(w) for name, w in job.weights.items()})
    return layer


def _timed(job: BenchmarkJob, layer: nn.Module, dtype: torch.dtype = torch.float32) -> Run:
    torch.set_num_threads(job.threads)
    if job.task is Task.WHOLE_STEP:
        return _whole_step(job, layer, dtype)
    x, dy = torch.tensor(job.x, dtype=dtype), torch.tensor(job.dy, dtype=dtype)
    forward = _forward(job, layer)
    if job.task is Task.TRAIN:
        leaves = [x.requires_grad_(), *map(layer.get_parameter, job.weights)]
        return lambda: torch.autograd.grad(forward(x), leaves, dy)

    def infer() -> list[Tensor]:
        with torch.inference_mode():
            return [forward(x)]

    return infer


def _forward(job: BenchmarkJob, layer: nn.Module) -> Callable[[Tensor], Any]:
    state = None

    def carrying_state(x: Tensor) -> Any:
        nonlocal state
        y, state = layer(x, state)
        return y

    if job.lengths is None:
        return carrying_state if job.task is Task.STREAM else lambda x: layer(x)[0]
    lengths = torch.tensor(job.lengths)
    if not job.workload.stock:
        return lambda x: layer(x, lengths=lengths)[0]

    def packing(x: Tensor) -> Tensor:
        y, _ = layer(pack_padded_sequence(x, lengths, enforce_sorted=False))
        return pad_packed_sequence(y, total_length=len(x))[0]

    return packing


def _whole_step(job: BenchmarkJob, layer: nn.Module, dtype: torch.dtype) -> Run:
    torch.manual_seed(0)
    embed, head = nn.Embedding(_SYMBOLS, job.x.shape[2]), nn.Linear(job.dy.shape[2], _SYMBOLS)
    optimizer = torch.optim.Adam(nn.ModuleList([embed, layer, head]).to(dtype).parameters())
    text = torch.randint(_SYMBOLS, (job.workload.steps + 1, job.workload.batch))

    def step() -> list[Tensor]:
        optimizer.zero_grad()
        scores = head(layer(embed(text[:-1]))[0])
        loss = functional.cross_entropy(scores.flatten(0, 1), text[1:].flatten())
        torch.autograd.backward(loss)
        optimizer.step()
        return [loss.detach()]

    return step
