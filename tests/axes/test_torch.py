"""Cells with axes in `Recurrent`: on the kernels, and as plain PyTorch operations."""

import io
import pickle

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

import recurra
import recurra.torch
from axes_cells import CELLS, Decoder, Filter, Mamba2, problem_for, run_plainly, several
from emulated_gpu import emulated_gpu
from gradients import assert_all_close
from recurra import Fixed, Spec
from recurra.torch import Recurrent
from torch_models import flat

pytestmark = pytest.mark.filterwarnings("ignore:.*plain PyTorch operations")
slow = pytest.mark.slow
BACKENDS = ["reference", "torch_ops", pytest.param("cpu", marks=slow)]
BOTH = {"num_layers": 2, "direction": "bidirectional"}


class Trial:
    """A problem's layer and tensors."""

    def __init__(self, cell, backend="reference", options=None, recompute=None, **call):
        self.problem = problem_for(Spec(cell, 2, 4, dtype="float64", **options or {}), **call)
        self.layer = Recurrent(cell, 2, 4, backend=backend, recompute=recompute, **options or {})
        self.layer.double().load_state_dict(
            {n: torch.tensor(w) for n, w in self.problem.weights.items()}
        )
        arrays = self.problem.arrays
        self.tensors = {name: torch.tensor(a, requires_grad=True) for name, a in arrays.items()}
        self.tensors |= dict(self.layer.named_parameters())

    def arguments(self, sequence=lambda t: t, rows=lambda t: t, state=lambda t: t):
        tensors, reset = self.tensors, self.problem.reset
        inputs = {
            name: (rows if isinstance(form, Fixed) else sequence)(tensors[f"input:{name}"])
            for name, form in self.problem.spec.cell.inputs.items()
        }
        hx = [state(tensor) for name, tensor in tensors.items() if name.startswith("state:")]
        options = {
            "inputs": inputs,
            "reset": None if reset is None else sequence(torch.tensor(reset)),
        }
        return {"input": sequence(tensors["x"]), "hx": hx or None, **options}

    def check(self, y, state):
        problem, results = self.problem, [*several(y), *several(state)]
        found = {k: result.numpy(force=True) for k, result in enumerate(results)}
        assert_all_close(found, dict(enumerate(run_plainly(problem))))
        cotangents = list(map(torch.tensor, (*several(problem.dy), *problem.dstate)))
        loss = sum((a * b).sum() for a, b in zip(results, cotangents, strict=True))
        gradients = torch.autograd.grad(loss, [*self.tensors.values()], materialize_grads=True)
        expected = problem.gradients("reference")  # which test_nets.py holds to finite differences
        found = dict(zip(self.tensors, map(np.asarray, gradients), strict=True))
        assert_all_close(found, {name: expected[name] for name in found})


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("cell", CELLS, ids=repr)
@pytest.mark.parametrize("ragged", [False, pytest.param(True, marks=slow)])
def test_values_and_gradients(cell, ragged, backend):
    options = BOTH | {"output_len": 3, "fill": 2.0} if ragged else {"direction": "reverse"}
    lengths = [2, 0, 4] if ragged else None
    trial = Trial(cell, backend, options, lengths=lengths, resets=ragged, state=ragged)
    if ragged:
        trial.tensors["x"].data[torch.arange(5)[:, None] >= torch.tensor(lengths)] = torch.nan
    trial.check(*trial.layer(**trial.arguments(), lengths=lengths))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("cell", [Decoder(), pytest.param(Filter(), marks=slow)], ids=repr)
def test_packed_input_in_any_order(cell, backend):
    trial = Trial(cell, backend, BOTH | {"merge": "sum"}, lengths=[2, 5, 4], resets=True)
    packed = trial.arguments(lambda t: pack_padded_sequence(t, [2, 5, 4], enforce_sorted=False))
    y, state, history = trial.layer(**packed, all_states=True)
    assert all(isinstance(each, PackedSequence) for each in (*several(y), *history))
    last = pad_packed_sequence(history[1])[0][[1, 4, 3], [0, 1, 2], 0]
    torch.testing.assert_close(last, state[1][0])
    trial.check(tuple(pad_packed_sequence(each)[0] for each in several(y)), state)


@pytest.mark.parametrize("cell", [Decoder(), Filter()], ids=repr)
def test_batch_first_unbatched_and_recomputed(cell):
    trial = Trial(cell, options={"layout": "time_major"}, recompute=2, batch=1)
    y, state = trial.layer(**trial.arguments(lambda t: t[:, 0], lambda t: t[0], lambda t: t[:, 0]))
    trial.check(tuple(each[:, None] for each in several(y)), tuple(s[:, None] for s in state))
    trial = Trial(cell)
    trial.layer.batch_first = True
    y, state = trial.layer(**trial.arguments(lambda t: t.transpose(0, 1)))
    trial.check(tuple(each.transpose(0, 1) for each in several(y)), state)


@pytest.mark.parametrize("backend", ["reference", pytest.param("cpu", marks=slow)])
def test_plain_operations_draw_the_kernels_masks(backend):
    noise = {"dropout": 0.3, "input_dropout": 0.2, "recurrent_dropout": 0.3, "zoneout": 0.3}
    results = []
    for name in backend, "torch_ops":
        trial = Trial(Filter(), name, BOTH | noise, lengths=[5, 2, 3])
        torch.manual_seed(0)
        found = flat(trial.layer(**trial.arguments(), lengths=[5, 2, 3], all_states=True))
        loss = sum(each.sin().sum() for each in found)
        results.append([*found, *torch.autograd.grad(loss, [*trial.tensors.values()])])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("backend", ["reference", "torch_ops"])
@pytest.mark.parametrize("call", [{"steps": 0}, {"batch": 0}, {"lengths": [0, 0, 0]}], ids=str)
def test_nothing_to_run(call, backend):
    trial = Trial(Decoder(), backend, **call)
    trial.tensors["x"].data.fill_(torch.nan)
    y, state = trial.layer(**trial.arguments(), lengths=call.get("lengths"))
    torch.testing.assert_close(state, (trial.tensors["state:0"], trial.tensors["state:1"]))
    loss = sum(each.sum() for each in (*y, *state))
    gradients = torch.autograd.grad(loss, [*trial.layer.parameters()], materialize_grads=True)
    assert not any(each.any() for each in (*y, *gradients))


@slow
@pytest.mark.parametrize("cell", [Mamba2(), Decoder()], ids=repr)
def test_second_derivatives_and_forward_mode(cell):
    trial = Trial(cell, "auto", steps=3, batch=2)
    arguments, name = trial.arguments(), next(iter(trial.problem.weights))

    def function(x, weight):
        given = arguments | {"input": x, "lengths": [3, 1]}
        return tuple(flat(torch.func.functional_call(trial.layer, {name: weight}, (), given)))

    tensors = trial.tensors["x"], trial.tensors[name]
    assert torch.autograd.gradcheck(function, tensors, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, tensors, fast_mode=True)


@pytest.mark.parametrize("backend", ["reference", "torch_ops"])
def test_vmap_over_a_fixed_input(backend):
    trial = Trial(Decoder(), backend)
    arguments = trial.arguments()

    def attention(memory):
        return trial.layer(**arguments | {"inputs": arguments["inputs"] | {"memory": memory}})[0][1]

    memories = torch.randn(2, 3, 4, 3, dtype=torch.float64)
    torch.testing.assert_close(
        torch.vmap(attention)(memories), torch.stack([*map(attention, memories)])
    )


@slow
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("cell", [Decoder(), Filter()], ids=repr)
def test_compiled_and_exported(cell, dynamic):
    torch.compiler.reset()
    trial = Trial(cell, "auto", resets=True)
    compiled = torch.compile(trial.layer, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    trial.check(*compiled(**trial.arguments()))
    exported = torch.export.export(trial.layer, (), trial.arguments()).module()
    torch.testing.assert_close(exported(**trial.arguments()), trial.layer(**trial.arguments()))


@pytest.mark.parametrize("backend", ["reference", "torch_ops"])
def test_a_look_up_outside_its_table(backend):
    trial = Trial(Decoder(), backend)
    trial.tensors["state:1"].data[0, 1] = 5
    trial.layer(**trial.arguments(), lengths=[5, 0, 5])
    with pytest.raises(IndexError, match="look-up's index"):
        trial.layer(**trial.arguments())


def test_another_device_runs_plain_operations_and_says_why():
    layer = Recurrent(Mamba2(), 2, 4, device="meta")
    with pytest.warns(
        RuntimeWarning, match="plain PyTorch operations: there are no kernels for meta"
    ):
        y, (memory, _) = layer(torch.empty(5, 3, 2, device="meta"))
    assert y.shape == (5, 3, 4) and memory.shape == (1, 3, 2, 3, 4)


def test_the_cuda_back_end_declines_with_its_reason():
    trial = Trial(Filter(), "auto")
    with emulated_gpu():
        with pytest.warns(RuntimeWarning, match="CUDA kernels do not take a cell with axes"):
            results = trial.layer(**trial.arguments())
        with pytest.raises(recurra.CannotRun, match="do not take a cell with axes"):
            Trial(Filter(), "cuda").layer(**trial.arguments())
    trial.check(*results)


@pytest.mark.parametrize("cell", [Decoder(), Mamba2()], ids=repr)
def test_results_can_be_changed_and_detached_in_place(cell):
    trial = Trial(cell)
    y, state = trial.layer(**trial.arguments())
    several(y)[-1].mul_(0).sum().backward()
    assert not trial.tensors["x"].grad.any()
    assert not any(each.detach_().requires_grad for each in state)


def test_a_tensor_of_the_wrong_shape_is_named():
    trial = Trial(Filter())
    mean, cov = (arguments := trial.arguments())["hx"]
    with pytest.raises(ValueError, match=r"hx\[1\] has shape \(1, 3, 9\); expected \(1, 3, 3, 3\)"):
        trial.layer(**arguments | {"hx": (mean, cov.flatten(2))})
    arguments["inputs"]["sensors"] = arguments["inputs"]["sensors"].mT
    with pytest.raises(ValueError, match=r"inputs\['sensors'\] has .* expected \(5, 3, 2, 3\)"):
        trial.layer(**arguments)


def test_a_pickled_layer_and_its_net():
    trial, file = Trial(Filter()), io.BytesIO()
    torch.save(trial.layer, file)
    again = pickle.loads(pickle.dumps(torch.load(io.BytesIO(file.getvalue()), weights_only=False)))
    expected = trial.layer(**trial.arguments())
    torch.testing.assert_close(again(**trial.arguments()), expected)
    y, _ = recurra.from_torch(again, backend="reference")(**trial.problem.call())
    np.testing.assert_allclose(y, expected[0].detach(), atol=1e-12)
