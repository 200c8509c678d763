"""What the manual's pages take for granted: a model, some data, a file or two."""

from pathlib import Path

import numpy as np

import recurra


def _files():
    import torch

    torch.manual_seed(0)
    model = torch.nn.ModuleDict({"lstm": torch.nn.LSTM(40, 32)})
    torch.save(model.state_dict(), "model.pt")
    model["encoder"] = torch.nn.GRU(40, 32)
    torch.save({"model_state": model.state_dict(), "epoch": 3}, "checkpoint.pt")
    net, x = recurra.load("model.pt"), np.ones((3, 3, 40), np.float32)
    for name in ("net", "voice"):
        net.save(f"{name}.safetensors")
    return model, net, x


def _script():
    Path("train.py").write_text(
        "import sys, torch, recurra.torch\n"
        "assert sys.argv[1:] == ['--epochs', '2']\n"
        "assert recurra.torch.explain(torch.nn.GRU(40, 32), torch.ones(3, 3, 40))\n"
    )
    return {}


def _readme():
    import torch

    import recurra.onnx

    _script()
    model, net, x = _files()
    recurra.onnx.save(net, "model.onnx")
    tensors = {"batch": torch.from_numpy(x), "episode_starts": torch.eye(3, dtype=torch.bool)}
    return tensors | {"model": model, "x": x, "lengths": [3, 1, 2], "frame": x[0, :1]}


def _cli():
    import openvino

    import recurra.onnx

    _, net, x = _files()
    recurra.onnx.save(net, "net.onnx")
    openvino.save_model(openvino.Core().read_model("net.onnx"), "model.xml")
    for name, array in {"x": x, "part2": x, "lengths": [3, 1, 2]}.items():
        np.save(name, array)
    np.savez("state", **dict(zip("hc", net(x)[1], strict=True)))
    return {}


def _saved_nets():
    _files()
    return {}


GIVENS = {
    "README.md": _readme,
    "docs/guide/deployment.md": _saved_nets,
    "docs/guide/numpy.md": _saved_nets,
    "docs/guide/pytorch.md": _script,
    "docs/reference/command.md": _cli,
}
