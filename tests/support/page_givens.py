"""What the manual's pages take for granted: a model, some data, a file or two."""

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


def _readme():
    import torch

    import recurra.onnx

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


def _deployment():
    _files()
    return {}


GIVENS = {
    "README.md": _readme,
    "docs/cli.md": _cli,
    "docs/deployment.md": _deployment,
}
