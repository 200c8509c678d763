"""`recurra.load` on all that PyTorch and the libraries on top of it save, checked against them."""

import collections
import dataclasses
import enum
import fractions
import functools
import io
import os
import pickle
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import onnx_real
import recurra
import recurra.torch
from nets import assert_close
from processes import run_python
from recurra.loading import select

X = torch.linspace(-2, 2, 30).reshape(5, 2, 3).sin()
pytestmark = pytest.mark.filterwarnings(
    "ignore::FutureWarning", "ignore::DeprecationWarning", "error:the module at"
)


@pytest.fixture
def path(tmp_path):
    torch.manual_seed(0)
    return tmp_path / "model.pt"


def assert_same_layer(net, layer):
    if not isinstance(net, recurra.Net):
        net = recurra.load(net, backend="reference")
    if isinstance(layer, nn.RNNCellBase):
        h = layer(X[0])
        assert_close(
            net(X[:1].numpy())[0][0], (h[0] if isinstance(h, tuple) else h).detach().numpy()
        )
    else:
        assert_close(net(X.numpy())[0], layer(X)[0].detach().numpy())


def slow_but(cases, *quick):
    return [pytest.param(case, marks=() if case in quick else pytest.mark.slow) for case in cases]


class Policy(nn.Module):
    def __init__(self, memory):
        super().__init__()
        self.memory = memory
        self.register_buffer("steps", torch.zeros(1, dtype=torch.long))

    def forward(self, x):
        return self.memory(x)[0]


LAYERS = {
    "lstm": lambda: nn.LSTM(3, 4, 2, bidirectional=True, proj_size=2),
    "gru": lambda: nn.GRU(3, 4, bias=False, batch_first=True),
    "relu": lambda: nn.RNN(3, 4, 2, nonlinearity="relu", batch_first=True, dropout=0.5),
    "tanh": lambda: nn.RNN(3, 4, bidirectional=True),
    "lstm cell": lambda: nn.LSTMCell(3, 4),
    "relu cell": lambda: nn.RNNCell(3, 4, nonlinearity="relu"),
}
WHOLE_MODELS = {
    "scripted": lambda model, x, path: torch.jit.script(model).save(path),
    "traced": lambda model, x, path: torch.jit.trace(model, x).save(path),
    "frozen": lambda model, x, path: torch.jit.freeze(torch.jit.script(model)).save(path),
    "frozen trace": lambda model, x, path: torch.jit.freeze(torch.jit.trace(model, x)).save(path),
    "lite": lambda model, x, path: torch.jit.script(model)._save_for_lite_interpreter(str(path)),
    "pickled": lambda model, x, path: torch.save(model, path),
    "old": lambda model, x, path: torch.save(model, path, _use_new_zipfile_serialization=False),
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("form", WHOLE_MODELS)
@pytest.mark.parametrize("kind", slow_but(LAYERS, "gru"))
def test_whole_models(kind, form, path):
    model = Policy(LAYERS[kind]()).eval()
    WHOLE_MODELS[form](model, X[0] if "cell" in kind else X, path)
    if form == "frozen trace" and "cell" in kind:  # nothing is left of it but products
        with pytest.raises(ValueError, match="frozen"):
            recurra.load(path)
    else:
        assert_same_layer(path, model.memory)


class Restoring(Policy):
    @torch.jit.export
    def __getstate__(self):
        return self.steps, self.training

    @torch.jit.export
    def __setstate__(self, state: tuple[torch.Tensor, bool]):
        print("it ran")
        self.steps, self.training = state


def test_torchscripts_code_is_not_run(path, capfd):
    model = Policy(nn.GRU(3, 4))
    model.other = Restoring(nn.Identity())
    torch.jit.script(model).save(path)
    assert_same_layer(path, model.memory)
    assert "it ran" not in capfd.readouterr().out


class Attributes(dict):
    def __init__(self, **entries):
        super().__init__(entries)
        self.__dict__ = self


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass
class Trainer:
    weights: dict


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", slow_but([1, 2, 4, 5], 2, 4))
def test_foreign_objects_are_passed_over_and_never_run(protocol, zipped, path):
    layer, trap = nn.LSTM(3, 4), MakesFolder(path.with_name("made"))
    notes = Attributes(
        optimizer=functools.partial(torch.optim.Adam, lr=1e-3),
        counts=collections.defaultdict(list, {(1, 2): [3], None: {4}, 1 << 99: frozenset("a")}),
        recent=collections.deque([b"\xff", bytearray(3), 1j, range(3), np.ones(2), torch.float16]),
        kinds=[
            Colour.RED,
            fractions.Fraction(1, 3),
            nn.ReLU,
            nn.MSELoss(),
            torch.eye(2).to_sparse(),
        ],
        trap=trap,
    )
    checkpoint = {"hyper_parameters": notes, "state_dict": Attributes(**layer.state_dict())}
    torch.save(checkpoint, path, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    assert_same_layer(path, layer)
    assert not trap.path.exists()


def test_weights_within_an_object_and_a_module_beside_its_state_dict(path):
    layer = nn.GRU(3, 4, batch_first=True)
    torch.save({"hyper_parameters": {"net": layer}, "state_dict": layer.state_dict()}, path)
    assert_same_layer(path, layer)
    torch.save({"model": layer, "average": nn.GRU(3, 4).state_dict()}, path)
    with pytest.raises(ValueError, match="2 recurrent layers"):
        recurra.load(path)
    torch.save(Trainer(layer.state_dict()), path)
    assert_same_layer(recurra.load(path, backend="reference", layout="batch_major"), layer)


def test_a_module_of_another_class_is_not_taken_for_pytorchs_in_silence(path):
    cell = recurra.cells.GRU(reset="before")
    torch.save(layer := recurra.torch.Recurrent(cell, 3, 4), path)
    with pytest.warns(UserWarning, match=r"Recurrent', whose equations are not read"):
        recurra.load(path, backend="reference")
    assert_same_layer(recurra.load(path, cell=cell, backend="reference"), layer)
    for layer in recurra.torch.LSTM(3, 4), recurra.torch.GRUCell(3, 4):
        torch.save(layer, path)
        assert recurra.load(path, backend="reference").spec.hidden_size == 4


class Marked(torch.Tensor):
    """A subclass."""


def test_views_of_one_storage_and_tensors_of_any_kind(path):
    layer, flat = nn.GRU(3, 4), torch.randn(200)
    tensors = {
        "weight_ih_l0": flat[7:43].view(3, 12).T.as_subclass(Marked),
        "weight_hh_l0": nn.Parameter(flat[50:146:2].view(12, 4)),
        "bias_ih_l0": flat[:12].to(torch.float8_e4m3fn),
        "bias_hh_l0": torch._neg_view(flat[:1].expand(12)),
    }
    tensors["weight_hh_l0"].note = "with state"
    layer.load_state_dict(tensors)
    torch.save(tensors, path)
    assert_same_layer(path, layer)


def test_no_checksums_and_the_other_byte_order(path):
    layer = nn.GRU(3, 4)
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        torch.save(layer.state_dict(), path)
    assert_same_layer(path, layer)
    torch.save(layer.state_dict(), file := io.BytesIO())
    with zipfile.ZipFile(file) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            content = b"big" if name.endswith("byteorder") else old.read(name)
            swapped = "/data/" in name and np.frombuffer(content, "f4").byteswap().tobytes()
            new.writestr(name, swapped or content)
    assert_same_layer(path, layer)


def test_pytorch_is_not_needed(path):
    torch.save(nn.GRU(3, 4).state_dict(), path)
    code = """
        import sys, recurra
        net = recurra.load(sys.argv[1], backend="reference")
        print(net.spec.hidden_size, "torch" in sys.modules)
    """
    assert run_python(code, str(path)).stdout.split() == ["4", "False"]


def write_pickle(path, content):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("archive/data.pkl", content)


def test_pickles_that_would_cost_pythons_unpickler_dearly(path, monkeypatch):
    doubled = pickle.EMPTY_TUPLE + (pickle.DUP + pickle.TUPLE2) * 100
    for content, message in [
        (b"Nr\xff\xff\xff\x7f.", "neither a spec nor weights"),  # a memo of 2^31 entries
        (b"}" + doubled + b"Ns.", "neither a spec nor weights"),  # a key with 2^100 leaves
        (b"\x8e" + (1 << 40).to_bytes(8, "little") + b".", "truncated or damaged"),
    ]:
        write_pickle(path, content)
        with pytest.raises(ValueError, match=message):
            recurra.load(path)
    write_pickle(path, pickle.dumps([[[[0]] * 50] * 50] * 50))
    for limit, message in [
        ("search.MAX_ENTRIES", "over 100 tensors"),
        ("pickles.MAX_OPCODES", "over 100 opcodes"),
        ("checkpoint.MAX_PICKLE_BYTES", "the limit is 100"),
    ]:
        monkeypatch.setattr(f"recurra.loading.pytorch.{limit}", 100)
        with pytest.raises(ValueError, match=message) as caught:
            recurra.load(path)
        assert "damaged" not in str(caught.value)


def test_a_member_longer_than_its_zip_file(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", b"N.")
        archive.infolist()[0].compress_size = 1 << 30
    with pytest.raises(ValueError, match="longer than the file"):
        recurra.load(path)


def pruned(layer, name):
    return prune.l1_unstructured(layer, name, 0.4)


METHODS = {
    "pruned": pruned,
    "pruned twice": lambda layer, name: pruned(pruned(layer, name), name),
    "weight norm, pruned": lambda m, name: pruned(nn.utils.weight_norm(m, name), f"{name}_v"),
}
for dim in 0, 1, None:
    METHODS[f"weight norm {dim}"] = functools.partial(nn.utils.weight_norm, dim=dim)
    METHODS[f"new weight norm {dim}"] = functools.partial(parametrizations.weight_norm, dim=dim)
    METHODS[f"spectral {dim}"] = functools.partial(nn.utils.spectral_norm, dim=dim)
    METHODS[f"new spectral {dim}"] = functools.partial(parametrizations.spectral_norm, dim=dim)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("kind", slow_but([nn.LSTM, nn.GRUCell, nn.RNN], nn.RNN))
def test_weights_that_are_stored_in_parts(kind, method, path):
    layer, is_cell = kind(3, 4), kind is nn.GRUCell
    for name in "weight_ih", "weight_hh":
        METHODS[method](layer, name if is_cell else f"{name}_l0")
    with torch.no_grad():
        for parameter in layer.parameters():  # or weight norm would change nothing
            parameter.mul_(torch.rand_like(parameter) + 0.5)
        for _ in range(5):  # spectral norm iterates in training
            layer(X[0] if is_cell else X)
    state = layer.eval().state_dict(prefix="rnn.")
    cell = recurra.cells.RNN() if kind is nn.RNN else None
    assert_same_layer(recurra.from_state_dict(state, "rnn.", cell, backend="reference"), layer)
    for save in torch.save, safetensors.torch.save_file:
        save({name: tensor.contiguous() for name, tensor in state.items()}, path)
        assert_same_layer(recurra.load(path, cell=cell, backend="reference"), layer)
        assert not select(path, None, cell, {}).left_out


def test_a_pruned_module_has_its_current_weights(path):
    layer = pruned(pruned(nn.LSTM(3, 4, bidirectional=True), "weight_ih_l0"), "bias_hh_l0_reverse")
    layer.weight_ih_l0_orig.data.mul_(2)
    torch.save(layer, path)
    assert_same_layer(path, layer)


def test_weight_drop():
    layer = nn.LSTM(3, 4)
    state = layer.state_dict()
    state["weight_hh_l0_raw"] = state["weight_hh_l0"]
    state["weight_hh_l0"] = nn.functional.dropout(state["weight_hh_l0"])
    assert_same_layer(recurra.from_state_dict(state, backend="reference"), layer)


def test_what_a_state_dict_does_not_tell(path):
    own = parametrize.register_parametrization(nn.GRU(3, 4), "weight_hh_l0", nn.Tanh())
    for layer in own, parametrizations.orthogonal(nn.GRU(3, 4), "weight_hh_l0"):
        with pytest.raises(ValueError, match=r"weight_hh_l0 is parametrized.*use from_torch"):
            recurra.from_state_dict(layer.state_dict())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_quantized_model_is_named(path):
    model = torch.ao.quantization.quantize_dynamic(Policy(nn.LSTM(3, 4)), {nn.LSTM})
    for save in torch.save, lambda _, path: torch.jit.script(model).save(path):
        save(model.state_dict(), path)
        with pytest.raises(ValueError, match=r"quantized by PyTorch.*weight_dtype='int8'"):
            recurra.load(path)


@pytest.mark.slow
def test_an_exported_program_is_named(path):
    torch.export.save(torch.export.export(Policy(nn.GRU(3, 4)), (X,)), pt2 := f"{path}2")
    with pytest.raises(ValueError, match=r"\.pt2 archive.*state_dict\(\)"):
        recurra.load(pt2)


@pytest.mark.slow
def test_sileros_own_archive(path):
    path.write_bytes(onnx_real.silero(suffix=".jit"))
    cell, x = nn.LSTMCell(128, 128), torch.randn(1, 2, 128)
    cell.load_state_dict(torch.jit.load(path)._model_8k.decoder.rnn.state_dict())
    net = recurra.load(path, "_model_8k", backend="reference")
    assert_close(net(x.numpy())[0][0], cell(x[0])[0].detach().numpy())


@pytest.mark.slow
def test_stable_baselines(path):
    from sb3_contrib import RecurrentPPO

    options = {"lstm_hidden_size": 4, "n_lstm_layers": 2}
    agent = RecurrentPPO("MlpLstmPolicy", "Pendulum-v1", policy_kwargs=options)
    agent.save(path)
    for name in "actor", "critic":
        net = recurra.load(path, f"lstm_{name}", backend="reference")
        assert_same_layer(net, getattr(agent.policy, f"lstm_{name}"))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_lightning_with_omegaconf(path):
    import lightning
    from omegaconf import OmegaConf

    class Model(lightning.LightningModule):
        def __init__(self, config, optimizer, net):
            super().__init__()
            self.save_hyperparameters()
            self.net = net

        def training_step(self, x):
            return self.net(x)[0].sum()

        def configure_optimizers(self):
            return self.hparams.optimizer(self.parameters())

    config = OmegaConf.create({"sizes": [3, 4], "data": {"rate": "${sizes.0}"}})
    model = Model(config, functools.partial(torch.optim.Adam, lr=0.1), nn.LSTM(3, 4))
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_steps=1, default_root_dir=path.parent, **quiet)
    trainer.fit(model, torch.utils.data.DataLoader([X[0]]))
    trainer.save_checkpoint(path)
    assert_same_layer(path, model.net)
