"""Seeded random step functions in PyTorch: views, in-place writes, reductions and products."""

import random

import torch
import torch.nn.functional as F

from real_steps import ClippedGradient, FastSigmoidSpike
from scan_oracle import normal

UNARY = [
    *(torch.tanh, torch.sigmoid, torch.sin, torch.abs, torch.neg, torch.relu, torch.erf),
    *(F.softplus, F.silu, F.gelu, F.elu, F.hardtanh, F.logsigmoid, F.leaky_relu, F.mish),
    *(torch.clone, torch.Tensor.detach, torch.Tensor.contiguous, ClippedGradient.apply),
    lambda a: FastSigmoidSpike.apply(a - 0.123, 2.0),
    lambda a: a.clamp(-0.51, 0.73),
    lambda a: (a * a + 0.5) ** 0.7,
    lambda a: 0.3 - a / 3,
    lambda a: F.dropout(a, 0.2),
    lambda a: a + 0.1 * torch.randn_like(a),
    lambda a: torch.no_grad()(torch.cos)(a),
]
BINARY = [
    *(torch.add, torch.sub, torch.mul, torch.logaddexp),
    lambda a, b: torch.maximum(a, b + 0.017),
    lambda a, b: a / (b * b + 1),
    lambda a, b: torch.where(a > b + 0.013, a, b),
    lambda a, b: torch.lerp(a, b, 0.25),
]
ALONG = [
    *(torch.sum, torch.mean, torch.logsumexp, torch.softmax, torch.log_softmax, torch.cumsum),
    lambda a, k: a.amax(k, keepdim=True),
    lambda a, k: (a + torch.rand_like(a)).min(k).values,
    lambda a, k: a.gather(k, (a + torch.rand_like(a)).argmax(k, keepdim=True)),
    lambda a, k: a.flip(k),
    lambda a, k: a.roll(1, k),
    lambda a, k: a.select(k, -1),
    lambda a, k: a.unsqueeze(k),
    lambda a, k: a.movedim(k, -1),
    lambda a, k: a.flatten(k),
    lambda a, k: a.chunk(2, k)[-1],
    lambda a, k: a.movedim(k, 0)[::2].movedim(0, k),
    lambda a, k: a.unflatten(k, (2 - a.shape[k] % 2, -1)),
    lambda a, k: a.unfold(k, min(2, a.shape[k]), 1),
    lambda a, k: torch.cat([a, a.cos()], k),
    lambda a, k: torch.stack([a, -a], k),
    lambda a, k: F.layer_norm(a, a.shape[k:], eps=0.1),
]


class RandomStep:
    """Every call makes the same choices. With `mixes_rows`, they may act along the batch too."""

    def __init__(self, seed, batch, mixes_rows):
        choose = random.Random(seed)
        self.seed, self.first_axis, self.weights = seed, 0 if mixes_rows else 1, {}

        def shapes():
            return [choose.choices([1, 2, 3, 4], k=choose.randint(0, 2)) for _ in "ab"]

        self.init = [normal(batch, *shape) for shape in shapes()]
        self.xs = [normal(4, batch, *shape) for shape in shapes()]
        with torch.no_grad():
            self(self.init, [x[0] for x in self.xs])

    def weight(self, *shape):
        if shape not in self.weights:
            with torch.enable_grad():
                self.weights[shape] = normal(*shape, scale=0.5)
        return self.weights[shape]

    def fitted(self, a, shape):
        """A linear function of `a`, in the given shape."""
        if a.shape == shape:
            return a
        rows = shape[0] if shape and a.shape[:1] == shape[:1] else 1
        a = a.reshape(rows, -1)
        return F.linear(a, self.weight(shape.numel() // rows, a.shape[1])).view(shape)

    def written(self, choose, a, b):
        """`a`, after writes in place through views."""
        a = choose.choice(
            [a.clone(), a * 2, torch.zeros(a.shape), torch.ones_like(a), a.detach() + 1]
        )
        for _ in range(choose.randint(1, 3)):
            part = a
            for k in range(self.first_axis, a.ndim):
                start = choose.randrange(a.shape[k])
                part = part.narrow(k, start, choose.randint(1, a.shape[k] - start))
            value = self.fitted(b, part.shape)
            choose.choice([part.copy_, part.add_, part.sub_, lambda _, p=part: p.fill_(0.4)])(value)
        return a

    def __call__(self, carry, x):
        choose, values = random.Random(self.seed), [*carry, *x]
        for _ in range(choose.randint(4, 12)):
            a, b = choose.choice(values[-3:]), choose.choice(values)
            kind, axes = choose.random(), range(self.first_axis, a.ndim)
            if kind < 0.25:
                new = choose.choice(UNARY)(a)
            elif kind < 0.45:
                other = choose.choice([self.fitted(b, a.shape), self.weight(*a.shape[1:])])
                new = choose.choice(BINARY)(a, other)
            elif kind < 0.6:
                new = self.written(choose, a, b)
            elif kind < 0.7 and a.ndim == 3:
                new = torch.einsum(choose.choice(["bij,bkj->bik", "bij,bij->bj"]), a, a.sin())
            elif axes and a.numel() < 200:
                new = choose.choice(ALONG)(a, choose.choice(axes))
            else:
                new = a.tanh()
            values.append(new)
        pairs = zip(values[:-3:-1], carry, strict=True)
        return [self.fitted(new, old.shape).tanh() for new, old in pairs], choose.sample(values, 2)
