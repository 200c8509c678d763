"""The LayerNorm LSTM as a PyTorch user has to write it, with the input's share hoisted."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from recurra.cli.benchmark.job import BenchmarkJob

States = list[tuple[Tensor, Tensor]]


class LayerNormLoop(nn.Module):
    def __init__(self, job: BenchmarkJob) -> None:
        super().__init__()
        self.suffixes, self.hidden_size = job.suffixes, job.spec.hidden_size
        for name, weight in job.weights.items():
            self.register_parameter(name, nn.Parameter(torch.empty(weight.shape)))

    def forward(
        self, x: Tensor, states: States | None = None, lengths: Tensor | None = None
    ) -> tuple[Tensor, States]:
        live = None if lengths is None else (torch.arange(len(x))[:, None] < lengths)[..., None]
        zero, finals = x.new_zeros(x.shape[1], self.hidden_size), States()
        for layer in self.suffixes:
            outputs = []
            for suffix in layer:
                h, c = states[len(finals)] if states else (zero, zero)
                y, final = self._sweep(suffix, x, h, c, live)
                outputs.append(y if live is None else y * live)
                finals.append(final)
            x = torch.cat(outputs, 2) if len(outputs) > 1 else outputs[0]
        return x, finals

    def _sweep(
        self, suffix: str, x: Tensor, h: Tensor, c: Tensor, live: Tensor | None
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        own = {name.removesuffix(suffix): weight for name, weight in self.named_parameters()}

        def norm(name: str, value: Tensor) -> Tensor:
            gain, bias = own[f"gain_{name}"], own[f"bias_{name}"]
            return functional.layer_norm(value, gain.shape, gain, bias)

        frames = norm("ih", functional.linear(x, own["weight_ih"])).unbind()
        outputs = list(frames)
        for t in range(len(x))[:: -1 if suffix.endswith("reverse") else 1]:
            gates = frames[t] + norm("hh", functional.linear(h, own["weight_hh"]))
            i, f, g, o = gates.chunk(4, 1)
            new_c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            outputs[t] = o.sigmoid() * norm("c", new_c).tanh()
            if live is None:
                h, c = outputs[t], new_c
            else:
                h, c = outputs[t].where(live[t], h), new_c.where(live[t], c)
        return torch.stack(outputs), (h, c)
