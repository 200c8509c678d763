"""Streaming models as PyTorch's two exporters write them."""

import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional

from onnx_graphs import options, stock
from recurra.onnx import InferenceSession
from whole_models import assert_same

pytestmark = pytest.mark.slow


class Cells(nn.Module):
    shapes = (2, 13), (2, 24), (2, 24)

    def __init__(self):
        super().__init__()
        self.lstm, self.gru, self.norm = nn.LSTMCell(13, 24), nn.GRUCell(24, 24), nn.LayerNorm(24)

    def forward(self, x, h, c):
        h, c = self.lstm(x, (h, c))
        return self.gru(self.norm(h), c).log_softmax(-1), h, c


class Denoiser(nn.Module):
    shapes = (1, 2, 1, 17), (1, 2, 2, 17), (2, 1, 54)

    def __init__(self):
        super().__init__()
        conv = nn.utils.parametrizations.weight_norm(nn.Conv2d(2, 6, 3, (1, 2), (0, 1)))
        self.down = nn.Sequential(conv, nn.BatchNorm2d(6), nn.PReLU(6))
        self.gru = nn.GRU(54, 54, 2, batch_first=True)
        up = nn.ConvTranspose2d(6, 4, (1, 3), (1, 2), (0, 1))
        self.up = nn.Sequential(up, nn.GroupNorm(2, 4), nn.GLU(1))

    def forward(self, x, cache, h):
        window = torch.cat([cache, x], 2)
        y, h = self.gru(self.down(window).flatten(1)[:, None], h)
        mask = self.up(y.reshape(1, 6, 1, 9))
        return (
            mask * x.abs().clamp(min=1e-3) ** 0.3 * torch.atan2(x, mask).cos(),
            window[:, :, 1:],
            h,
        )


class Attention(nn.Module):
    shapes = (1, 1, 16), (1, 7, 16)

    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(16, 4, batch_first=True)
        self.lstm = nn.LSTM(16, 5, batch_first=True, bidirectional=True)

    def forward(self, x, cache):
        window = torch.cat([cache, x], 1)
        y = functional.gelu(self.attention(x, window, window, need_weights=False)[0])
        wide = self.lstm(window + y)[0]
        modes = "nearest", "linear"
        return sum(functional.interpolate(wide, scale_factor=2, mode=m) for m in modes), window[
            :, 1:
        ]


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("kind", [Cells, Denoiser, Attention])
def test_it_is_compiled_whole(kind, dynamo, tmp_path):
    torch.manual_seed(0)
    inputs, path = tuple(map(torch.randn, kind.shapes)), tmp_path / "model.onnx"
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(kind().eval(), inputs, path, dynamo=dynamo, verbose=False)
    session = InferenceSession(path, options())
    for scale in 1, -2:
        feed = {
            one.name: scale * x.numpy() for one, x in zip(session.get_inputs(), inputs, strict=True)
        }
        assert_same(session.run(None, feed), stock(path).run(None, feed))
    assert [report.reason for report in session.explain(whole=True)] == [""]
