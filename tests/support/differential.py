"""Seeded cases in which a model must do with Recurra what it does without.

A case is a kind of layer, a form of input, some changes to the model, and a use of it. Stock
PyTorch is the oracle: where it raises, the case proves nothing, and is passed over.

    python tests/support/differential.py [CASES] [FIRST_SEED]
"""

import contextlib
import copy
import io
import pickle
import random
import sys
import traceback
import warnings
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import recurra.torch

WIDTH = 6
KINDS = {
    "LSTM": (nn.LSTM, {}),
    "GRU": (nn.GRU, {}),
    "relu": (nn.RNN, {"nonlinearity": "relu", "bias": False}),
    "deep": (nn.LSTM, {"num_layers": 2, "bidirectional": True, "proj_size": 3}),
    "LSTMCell": (nn.LSTMCell, {}),
    "GRUCell": (nn.GRUCell, {}),
}


class Padded(nn.Module):
    """Each form takes `[steps, batch, width]` and lengths, and gives one tensor."""

    batch_first = False

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, lengths):
        return self.layer(x)[0]


class Unbatched(Padded):
    def forward(self, x, lengths):
        return self.layer(x[:, 0])[0]


class Continued(Padded):
    def forward(self, x, lengths):
        y, state = self.layer(x)
        return y + self.layer(x.flip(0), state)[0]


class Residual(Padded):
    batch_first = True

    def forward(self, x, lengths):
        x = x.sin().transpose(0, 1).contiguous()
        x += self.layer(x)[0]
        return x


class Sorted(Padded):
    def forward(self, x, lengths):
        return pad_packed_sequence(self.layer(pack_padded_sequence(x, lengths))[0])[0]


class Unsorted(Padded):
    def forward(self, x, lengths):
        packed = pack_padded_sequence(x, lengths.flip(0), enforce_sorted=False)
        output, state = self.layer(packed)
        return pad_packed_sequence(self.layer(output, state)[0], total_length=x.size(0))[0]


class Stepped(Padded):
    def forward(self, x, lengths):
        return self.layer(x[1], self.layer(x[0]))[0]


class SteppedUnbatched(Padded):
    def forward(self, x, lengths):
        return self.layer(x[1, 0], self.layer(x[0, 0]))[0]


LAYER_FORMS = Padded, Unbatched, Continued, Residual, Sorted, Unsorted
CELL_FORMS = Stepped, SteppedUnbatched


class Checkpointed(Padded):
    def forward(self, x, lengths):
        return checkpoint(self.layer, x, lengths, use_reentrant=False)


class Offloaded(Padded):
    def forward(self, x, lengths):
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.clone, torch.Tensor.clone):
            return self.layer(x, lengths)


class Functional(Padded):
    def forward(self, x, lengths):
        halved = {name: weight / 2 for name, weight in self.layer.named_parameters()}
        return torch.func.functional_call(self.layer, halved, (x, lengths))


def _recurrent_weight(model):
    layer = next(m for m in model.modules() if isinstance(m, nn.RNNBase | nn.RNNCellBase))
    return layer, "weight_hh_l0" if isinstance(layer, nn.RNNBase) else "weight_hh"


def _normed(model, example):
    parametrizations.weight_norm(*_recurrent_weight(model))
    return model


def _pruned(model, example):
    prune.l1_unstructured(*_recurrent_weight(model), 0.3)
    return model


def _reloaded(model, example):
    weights = {name: weight / 2 for name, weight in model.state_dict().items()}
    model.load_state_dict(weights, assign=True)
    return model


CHANGES = {
    "deepcopy": lambda model, example: copy.deepcopy(model),
    "pickle": lambda model, example: pickle.loads(pickle.dumps(model)),
    "frozen": lambda model, example: model.requires_grad_(False),
    "weight_norm": _normed,
    "prune": _pruned,
    "assign": _reloaded,
    "checkpoint": lambda model, example: Checkpointed(model),
    "hooks": lambda model, example: Offloaded(model),
    "functional_call": lambda model, example: Functional(model),
    "script": lambda model, example: torch.jit.script(model),
    "trace": lambda model, example: torch.jit.trace(model, example),
    "fx": lambda model, example: torch.fx.symbolic_trace(model),
    "export": lambda model, example: torch.export.export(model, example).module(),
    "compile": lambda model, example: torch.compile(model, backend="eager"),
    "aot": lambda model, example: torch.compile(model, backend="aot_eager"),
}


def _gradients(value, model, x, **options):
    leaves = [x, *(p for p in model.parameters() if p.requires_grad)]
    return torch.autograd.grad(value, leaves, materialize_grads=True, **options)


def _train(model, x, lengths, example):
    y = model(x.requires_grad_(), lengths)
    return [y, *_gradients(y.sin().sum(), model, x)]


def _accumulate(model, x, lengths, example):
    model(x, lengths).sin().sum().backward()
    return [p.grad for p in model.parameters()]


def _penalty(model, x, lengths, example):
    y = model(x.requires_grad_(), lengths)
    first = _gradients(y.sin().sum(), model, x, create_graph=True)[0]
    return [*_gradients(first.square().sum(), model, x)]


def _under(manager, use=lambda model, x, lengths, example: [model(x, lengths)]):
    def run(*arguments):
        with manager():
            return use(*arguments)

    return run


def _onnx(model, x, lengths, example):
    import onnxruntime

    file, feed = io.BytesIO(), {"x": x.numpy(), "n": lengths.numpy()}
    axes = {"x": [0, 1], "n": [0]}
    torch.onnx.export(model, example, file, dynamo=False, input_names=[*feed], dynamic_axes=axes)
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(file.getvalue(), options)
    feed = {port.name: feed[port.name] for port in session.get_inputs()}
    return [torch.from_numpy(session.run(None, feed)[0])]


USES = {
    "train": _train,
    "penalty": _penalty,
    "no_grad": _under(torch.no_grad),
    "inference_mode": _under(torch.inference_mode),
    "grad_in_inference_mode": _under(torch.inference_mode, _under(torch.enable_grad)),
    "flops": _under(lambda: FlopCounterMode(display=False), _accumulate),
    "grad": lambda model, x, n, _: [torch.func.grad(lambda x: model(x, n).sin().sum())(x)],
    "jvp": lambda model, x, n, _: [*torch.func.jvp(lambda x: model(x, n), (x,), (x.cos(),))],
    "vmap": lambda model, x, n, _: [torch.vmap(lambda x: model(x, n))(torch.stack([x, -x]))],
    "onnx": _onnx,
}


class Case(NamedTuple):
    kind: str
    form: type
    changes: tuple[str, ...]
    use: str

    def __str__(self):
        return "-".join([self.kind, self.form.__name__, *self.changes, self.use])


def drawn(seed, changes=None, use=None, form=None):
    """A case with two changes, or with those given."""
    pick = random.Random(seed)
    kind = pick.choice([k for k in KINDS if not form or ("Cell" in k) == (form in CELL_FORMS)])
    form = form or pick.choice(CELL_FORMS if "Cell" in kind else LAYER_FORMS)
    changes = tuple(pick.sample([*CHANGES], 2)) if changes is None else changes
    return Case(kind, form, changes, use or pick.choice([*USES]))


def results(case, accelerate=lambda model: model):
    torch.manual_seed(0)
    torch.compiler.reset()
    kind, options = KINDS[case.kind]
    options = options | ({"batch_first": True} if case.form.batch_first else {})
    model = accelerate(case.form(kind(WIDTH, WIDTH, **options)))
    example = torch.randn(5, 3, WIDTH), torch.tensor([5, 3, 2])
    x, lengths = torch.randn(4, 2, WIDTH), torch.tensor([4, 1])
    if "export" in case.changes:  # it fixes the shapes
        x, lengths = -example[0], example[1]
    for change in case.changes:
        model = CHANGES[change](model, example)
    return USES[case.use](model, x, lengths, example)


def check(case):
    """Holds `accelerate` and `enable` to stock. Gives False if stock cannot run the case."""
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        try:
            expected = results(case)
        except Exception:
            return False
        # No compiled graph can be differentiated twice. A stock layer stays out of the graph.
        twice_compiled = case.use == "penalty" and "aot" in case.changes
        found = [] if twice_compiled else [results(case, recurra.torch.accelerate)]
        with recurra.torch.enable():
            found.append(results(case))
    torch.testing.assert_close(found, [expected] * len(found), rtol=1e-4, atol=1e-4)
    return True


if __name__ == "__main__":
    count, first = [*map(int, sys.argv[1:]), 0][:2] if sys.argv[1:] else (1000, 0)
    outcomes = {True: 0, False: 0, None: 0}
    for seed in range(first, first + count):
        try:
            outcomes[check(drawn(seed))] += 1
        except Exception:
            outcomes[None] += 1
            print(seed, drawn(seed), traceback.format_exc(limit=-3), flush=True)
    print("{} agree, {} fail on stock, {} differ".format(*outcomes.values()))
    sys.exit(outcomes[None] > 0)
