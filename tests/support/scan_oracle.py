"""The plain Python loop that `recurra.torch.scan` must agree with, and the comparison."""

import torch
from torch.utils._pytree import tree_leaves, tree_map

import recurra.torch


def tensors_of(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def mapped(function, *trees):
    return tree_map(lambda *leaves: None if leaves[0] is None else function(*leaves), *trees)


def loop(step, init, xs=None, steps=None, reverse=False):
    steps = len(tensors_of(xs)[0]) if steps is None else steps
    carry, ys = init, [None] * steps
    for t in reversed(range(steps)) if reverse else range(steps):
        x = mapped(lambda leaf, t=t: leaf[t].clone(), xs)
        carry, ys[t] = step(mapped(torch.clone, carry), x)
    return carry, mapped(lambda *leaves: torch.stack(leaves), *ys)


def results_and_gradients(run, wrt):
    torch.manual_seed(1)
    results = tensors_of(run())
    generator = torch.Generator().manual_seed(2)
    seeds = [torch.randn(r.shape, generator=generator).to(r.dtype) for r in results]
    seeds = [s * (1 + 2j) if s.is_complex() else s for s in seeds]
    live = [result for result in results if result.requires_grad]
    seeds = [seed for seed, result in zip(seeds, results, strict=True) if result.requires_grad]
    found = torch.autograd.grad(live, wrt, seeds, allow_unused=True) if live and wrt else ()
    gradients = [torch.zeros_like(w) if g is None else g for w, g in zip(wrt, found, strict=False)]
    return results, gradients or [torch.zeros_like(w) for w in wrt]


def assert_same(run, expected, wrt, tolerance=1e-9):
    """Both are functions of nothing. They are compared in training and in inference."""
    wrt = [leaf for leaf in tensors_of(wrt) if leaf.requires_grad]
    options = {"rtol": tolerance, "atol": tolerance, "equal_nan": True}
    wanted = results_and_gradients(expected, wrt)
    for _ in "recorded", "dry run":
        torch.testing.assert_close(results_and_gradients(run, wrt), wanted, **options)
        with torch.no_grad():
            torch.testing.assert_close(results_and_gradients(run, [])[0], wanted[0], **options)


def check(step, init, xs=None, parameters=(), tolerance=1e-9, backend="cpu", **options):
    assert_same(
        lambda: recurra.torch.scan(step, init, xs, backend=backend, **options),
        lambda: loop(step, init, xs, **options),
        [init, xs, list(parameters)],
        tolerance,
    )


def normal(*shape, scale=1.0):
    return (scale * torch.randn(shape)).requires_grad_()


def uniform(low, high, *shape):
    return torch.empty(shape).uniform_(low, high).requires_grad_()
