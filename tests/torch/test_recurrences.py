"""The language models' recurrences, against their definitions as sums over the past."""

import warnings

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

from recurra import CannotRun
from recurra.torch import explain, recurrences
from torch_models import assert_close

BATCH, STEPS = 2, 7


def softplus(x):
    return np.log1p(np.exp(x))


def silu(x):
    return x / (1 + np.exp(-x))


def carried(logs):
    """[t, s, ...]: the product of the decays of steps s + 1 to t, or 0 if s is later than t."""
    total = np.cumsum(logs, 0)
    mask = np.tri(len(logs)).reshape(len(logs), len(logs), *[1] * (logs.ndim - 1))
    return np.exp((total[:, None] - total) * mask) * mask


# The oracles take one row.
def causal_convolution(x, weight, bias):
    spread = np.kron(weight[:, ::-1], [1, 0])
    return silu(np.stack([*map(np.convolve, x.T, spread)], 1)[: len(x)] + bias)


def selective_scan(x, dt, A, B, C, D, z, dt_bias):
    dt = softplus(dt + dt_bias)
    y = np.einsum("tn,tscn,sn,sc->tc", C, carried(dt[..., None] * A), B, dt * x)
    return (y + D * x) * silu(z)


def mamba2(x, dt, A, B, C, D, dt_bias):
    dt, B, C = softplus(dt + dt_bias).clip(0.2, 1.5), B.repeat(3, 1), C.repeat(3, 1)
    return np.einsum("thn,tsh,shn,sh,shp->thp", C, carried(dt * A), B, dt, x) + D[:, None] * x


def through_matrices(queries, transitions, keys, values):
    y = np.zeros_like(values)
    for t, query in enumerate(queries):
        for s in range(t, -1, -1):
            y[t] += np.einsum("hk,hk,hv->hv", query, keys[s], values[s])
            query = np.einsum("hk,hkj->hj", query, transitions[s])
    return y


def gated_delta_rule(q, k, v, g, beta):
    q, k = ((x / np.sqrt((x**2).sum(-1, keepdims=True) + 1e-6)).repeat(2, 1) for x in (q, k))
    erasing = np.eye(k.shape[-1]) - np.einsum("th,thk,thj->thkj", beta, k, k)
    transitions = erasing * np.exp(g).reshape(*beta.shape, 1, -1)
    return through_matrices(q / np.sqrt(k.shape[-1]), transitions, k, beta[..., None] * v)


def rwkv4(k, v, decay, bonus):
    age = (np.arange(len(k))[:, None] - np.arange(len(k)))[..., None]
    logs = k + np.where(age > 0, (1 - age) * np.exp(decay), np.where(age, -np.inf, bonus))
    weights = np.exp(logs - logs.max(1, keepdims=True))
    return (weights * v).sum(1) / weights.sum(1)


def rwkv7(r, w, k, v, a, b):
    transitions = np.exp(w)[..., None] * np.eye(w.shape[-1]) + np.einsum("thk,thj->thkj", b, a)
    return through_matrices(r, transitions, k, v)


def mlstm(q, k, v, i, f):
    gates = carried(-softplus(-f)) * np.exp(i)
    scale = np.maximum(gates.max(1), np.exp(np.cumsum(-softplus(-f), 0)))
    scores = np.einsum("thk,shk,tsh->tsh", q, k, gates) / np.sqrt(k.shape[-1])
    norm = np.maximum(abs(scores.sum(1)), 1) + 1e-6 * scale
    return np.einsum("tsh,shv->thv", scores, v) / norm[..., None]


T = ...  # stands for the batch and the steps
DELTA = {"q": (T, 2, 5), "k": (T, 2, 5), "v": (T, 4, 3), "g": (T, 4), "beta": (T, 4)}
CASES = {
    "convolution": (
        causal_convolution,
        {"x": (T, 11), "weight": (11, 3), "bias": (11,)},
        {"dilation": 2, "activation": "silu"},
    ),
    "mamba": (
        selective_scan,
        {"x": (T, 11), "dt": (T, 11), "A": (11, 4), "B": (T, 4), "C": (T, 4), "D": (11,)}
        | {"z": (T, 11), "dt_bias": (11,)},
        {"dt_softplus": True},
    ),
    "mamba2": (
        mamba2,
        {"x": (T, 6, 3), "dt": (T, 6), "A": (6,), "B": (T, 2, 5), "C": (T, 2, 5), "D": (6,)}
        | {"dt_bias": (6,)},
        {"dt_softplus": True, "dt_limit": (0.2, 1.5)},
    ),
    "delta": (gated_delta_rule, DELTA, {"normalize": True}),
    "kda": (gated_delta_rule, DELTA | {"g": (T, 4, 5)}, {"normalize": True}),
    "rwkv4": (rwkv4, {"k": (T, 11), "v": (T, 11), "decay": (11,), "bonus": (11,)}, {}),
    "rwkv7": (rwkv7, dict.fromkeys("rwkab", (T, 2, 5)) | {"v": (T, 2, 3)}, {}),
    "mlstm": (
        mlstm,
        {"q": (T, 2, 5), "k": (T, 2, 5), "v": (T, 2, 3), "i": (T, 2), "f": (T, 2)},
        {},
    ),
}
SQUASHED = dict.fromkeys("Agw", lambda x: -x.abs()) | dict.fromkeys("ab", lambda x: x / 4)
SQUASHED["beta"] = torch.sigmoid


class Case:
    def __init__(self, name, dtype=torch.float32, batch=BATCH, steps=STEPS):
        self.oracle, self.shapes, self.options = CASES[name]
        self.tensors = {}
        for key, shape in self.shapes.items():
            shape = (batch, steps, *shape[1:]) if shape[0] is T else shape
            self.tensors[key] = SQUASHED.get(key, torch.clone)(torch.randn(shape)).to(dtype)

    def cut(self, *index):
        return {k: t[index] if self.shapes[k][0] is T else t for k, t in self.tensors.items()}

    def __call__(self, tensors=None, backend="cpu", **options):
        function = getattr(recurrences, self.oracle.__name__)
        return function(**tensors or self.tensors, **self.options | options, backend=backend)

    def expected(self, row, steps=slice(None)):
        arrays = {k: t.detach().double().numpy() for k, t in self.cut(row, steps).items()}
        return torch.from_numpy(self.oracle(**arrays))

    def check(self, y):
        assert_close(y, torch.stack([*map(self.expected, range(len(y)))]).to(y.dtype))


each = pytest.mark.parametrize("name", CASES)


@each
@pytest.mark.parametrize("backend", ["cpu", "loop"])
def test_it_is_the_definition(name, backend):
    case = Case(name)
    case.check(case(backend=backend)[0])


@each
@pytest.mark.slow
def test_pieces_and_single_steps_go_on_from_the_state(name):
    case, state, ys = Case(name), None, []
    for start, stop in (0, 1), (1, 4), (4, 4), (4, 5), (5, 7):
        y, state = case(case.cut(slice(None), slice(start, stop)), state=state)
        ys.append(y)
    case.check(torch.cat(ys, 1))
    assert_close(state, case(backend="loop")[1])


@each
@pytest.mark.parametrize("backend", [pytest.param("cpu", marks=pytest.mark.slow), "loop"])
def test_a_reset_starts_afresh_whatever_came_before(name, backend):
    case, reset = Case(name), torch.zeros(BATCH, STEPS, dtype=torch.bool)
    reset[1, 3] = True
    next(iter(case.tensors.values()))[1, 2] = torch.nan
    y, _ = case(reset=reset, backend=backend)
    assert_close(
        [y[0], y[1, 3:]], [case.expected(0).float(), case.expected(1, slice(3, 7)).float()]
    )


@pytest.mark.parametrize(
    "name", [n if n == "delta" else pytest.param(n, marks=pytest.mark.slow) for n in CASES]
)
def test_first_and_second_derivatives_match_differences(name):
    case = Case(name, torch.float64, steps=3)
    reset = torch.tensor([[False] * 3, [False, False, True]])
    states = [leaf.clone() for leaf in tree_leaves(case(backend="loop")[1])]

    def function(*tensors):
        state = tensors[len(case.tensors) :]
        given = dict(zip(case.tensors, tensors, strict=False))
        return (*tree_leaves(case(given, state=state if state[1:] else state[0], reset=reset)),)

    tensors = [tensor.requires_grad_() for tensor in (*case.tensors.values(), *states)]
    assert torch.autograd.gradcheck(function, tensors, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, tensors, fast_mode=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mamba", "mamba2", "delta", "kda", "mlstm"])
def test_a_state_of_many_tiles_over_many_checkpoints(name, two_threads, monkeypatch):
    larger = {11: 520, 4: 16, 3: 64, 5: 96}
    oracle, shapes, options = CASES[name]
    grown = {k: (*s[:-1], larger.get(s[-1], s[-1])) for k, s in shapes.items()}
    grown |= {k: shapes[k] for k in ("g", "beta") if shapes.get(k) == (T, 4)}
    grown |= {k: (520, *grown[k][1:]) for k in shapes if shapes[k][0] == 11}
    monkeypatch.setitem(CASES, name, (oracle, grown, options))
    case, found = Case(name, torch.float64, steps=70), []
    tensors = [tensor.requires_grad_() for tensor in case.tensors.values()]
    for backend in "cpu", "loop":
        results = tree_leaves(case(backend=backend))
        found.append([*results, *torch.autograd.grad(sum(r.sin().sum() for r in results), tensors)])
    torch.testing.assert_close(*found, rtol=1e-8, atol=1e-8)


def test_large_keys_and_gates_do_not_overflow():
    case = Case("rwkv4")
    case.tensors["k"] = (case.tensors["k"] * 100).round()
    case.check(case()[0])
    case = Case("mlstm")
    case.tensors["i"] += 200
    assert case()[0].isfinite().all()


def test_narrow_dtypes_keep_a_float32_state():
    case = Case("mamba", torch.bfloat16)
    (y, state), exact = case(), case({k: t.float() for k, t in case.tensors.items()})
    assert y.dtype is torch.bfloat16 and y.equal(exact[0].bfloat16()) and state.equal(exact[1])


def test_any_strides_will_do_and_nothing_given_is_changed():
    case = Case("mamba")
    expected = case(state=(state := torch.randn(BATCH, 4, 11).mT), backend="loop")
    turned = {k: t.transpose(0, -1).contiguous().transpose(0, -1) for k, t in case.tensors.items()}
    kept = state.clone()
    assert_close(case(turned, state=state), expected)
    assert state.equal(kept) and all(turned[k].equal(t) for k, t in case.tensors.items())


def test_a_convolution_of_width_one_and_one_with_a_longer_state():
    x, weight, state = torch.randn(1, 2, 3), torch.randn(3, 1), torch.randn(1, 3, 4)
    assert_close(recurrences.causal_convolution(x, weight)[0], x * weight.T)
    y, last = recurrences.causal_convolution(x, weight.repeat(1, 2), state=state)
    assert_close(y[0, 0], (x[0, 0] + state[0, :, -1]) * weight[:, 0])
    assert last.equal(torch.cat([state[..., 2:], x.mT], 2))


def test_no_rows():
    y, state = Case("delta", batch=0)()
    assert (y.shape, state.shape) == ((0, STEPS, 4, 3), (0, 4, 5, 3))


def test_a_transform_or_another_device_runs_the_loop_and_says_so():
    case = Case("mamba")
    assert [each.backend for each in explain(case)] == ["cpu"]
    on_meta = {k: t.to("meta") for k, t in case.tensors.items()}
    with pytest.raises(CannotRun, match="not on the CPU"):
        case(on_meta)
    with pytest.warns(RuntimeWarning, match="Python loop"):
        assert case(on_meta, "auto")[0].shape == (BATCH, STEPS, 11)
    x = case.tensors["x"].requires_grad_()
    with warnings.catch_warnings(action="ignore"):
        got = torch.func.grad(lambda x: case(case.tensors | {"x": x}, "auto")[0].sum())(x)
    assert_close(got, torch.autograd.grad(case()[0].sum(), x))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["convolution", "mlstm"])
def test_torch_compile_keeps_the_kernels_unless_it_must_make_one_graph(name):
    case = Case(name)
    function = getattr(recurrences, case.oracle.__name__)
    for fullgraph, expected in (False, ["cpu"]), (True, []):
        torch.compiler.reset()
        compiled = torch.compile(function, backend="aot_eager", fullgraph=fullgraph)
        case.check(compiled(**case.tensors, **case.options)[0])
        assert [e.backend for e in explain(compiled, **case.tensors, **case.options)] == expected


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("mamba", {"B": torch.ones(2, 6, 4)}, ValueError, r"B has shape \(2, 6, 4\).*steps=7, n\)"),
        ("mamba", {"D": torch.ones(1)}, ValueError, r"D has shape \(1,\); expected \(channels=11"),
        ("mamba", {"state": torch.ones(2, 11)}, ValueError, r"state has shape \(2, 11\)"),
        ("mamba", {"C": None}, TypeError, "C must be a tensor, got None"),
        ("mamba", {"x": np.ones((2, 7, 11))}, TypeError, "x must be a tensor, got ndarray"),
        ("mamba", {"D": torch.ones(11).long()}, TypeError, "D must be floating-point"),
        ("mamba", {"D": torch.ones(11).to_sparse()}, TypeError, "D has layout torch.sparse_coo"),
        ("mamba", {"reset": torch.ones(2, 7)}, TypeError, "reset must be a tensor of booleans"),
        ("mamba", {"reset": [True]}, TypeError, "reset must be a tensor of booleans, got list"),
        ("mamba", {"reset": torch.ones(7, 2).bool()}, ValueError, r"reset has shape \(7, 2\)"),
        ("mamba", {"backend": "fast"}, ValueError, "backend must be one of"),
        ("mamba2", dict.fromkeys("BC", torch.ones(2, 7, 4, 5)), ValueError, "6 heads.* 4 groups"),
        ("mamba2", {"dt_limit": [1]}, ValueError, "dt_limit must be a pair"),
        ("rwkv4", {"state": torch.ones(3, 2, 11)}, TypeError, "state must be three tensors"),
        ("convolution", {"activation": "gelu"}, ValueError, "activation must be one of"),
        ("convolution", {"dilation": 0}, ValueError, "dilation must be between"),
        ("convolution", {"weight": torch.ones(11, 1, 3)}, ValueError, "weight has shape"),
        ("convolution", {"state": torch.ones(2, 11, 3)}, ValueError, "past=4"),
    ],
)
def test_bad_arguments_are_named(name, change, error, message):
    case = Case(name)
    with pytest.raises(error, match=message):
        getattr(recurrences, case.oracle.__name__)(**case.tensors | case.options | change)
