"""`recurra.torch.scan`: its options, its errors, and what makes it compile again."""

import collections
import math

import pytest
import torch
from torch import nn

from real_steps import STEPS
from recurra.torch import scan
from recurra.torch.scanning import function
from scan_oracle import assert_same, check, loop, mapped, normal

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("error")]
BACKENDS = pytest.mark.parametrize("backend", ["cpu", "loop"])
Pair = collections.namedtuple("Pair", "h c")


def leaky(h, x):
    h = 0.5 * h + x
    return h, h


@pytest.fixture
def programs(scan_on_numpy, monkeypatch):
    """The distinct programs that have been asked for."""
    asked, make = set(), function.scan_program
    monkeypatch.setattr(function, "scan_program", lambda *key: asked.add(key) or make(*key))
    return asked


def test_a_known_result():
    h, ys = scan(leaky, torch.tensor(8.0), torch.tensor([1.0, 2.0, 3.0]), backend="cpu")
    assert (h.item(), ys.tolist()) == (5.25, [5.0, 4.5, 5.25])


def test_machine_code_in_float32_on_two_threads(two_threads):
    torch.set_default_dtype(torch.float32)
    check(*STEPS["gru_cell_with_a_norm_and_a_head"](), tolerance=1e-5)


@BACKENDS
def test_trees_keep_their_types(backend, scan_on_numpy):
    def step(carry, x):
        h, n = carry["state"].h + x["a"][0], carry["count"] + 1
        assert x["a"][1] is None
        return {"count": n, "state": Pair(h, carry["state"].c)}, [h, None, {"n": n}]

    init = {"state": Pair(torch.zeros(2), torch.ones(2)), "count": 0}
    carry, ys = scan(step, init, {"a": (torch.ones(3, 2), None)}, backend=backend)
    assert list(carry) == ["state", "count"]
    assert carry["state"].h.tolist() == [3, 3] and carry["state"].c.tolist() == [1, 1]
    assert isinstance(ys, list) and ys[1] is None and ys[2]["n"].tolist() == [1, 2, 3]


@BACKENDS
@pytest.mark.parametrize("dim", [1, 2, -1, -2])
def test_time_along_another_axis(dim, backend, scan_on_numpy):
    h, xs = normal(2, 3), normal(4, 2, 3)

    def expected():
        carry, ys = loop(leaky, h, xs)
        return carry, ys.movedim(0, dim)

    assert_same(
        lambda: scan(leaky, h, xs.movedim(0, dim), dim=dim, backend=backend), expected, [h, xs]
    )
    assert scan(leaky, h, xs.movedim(0, dim), dim=dim, backend=backend)[1].is_contiguous()


@BACKENDS
def test_no_xs_and_no_carry(backend, scan_on_numpy):
    check(lambda h, _: (h.sin(), h), normal(2), steps=4, reverse=True, backend=backend)
    check(lambda _, x: (None, x.sin()), None, normal(4, 2), backend=backend)


@BACKENDS
@pytest.mark.parametrize("shape", [(0, 2, 3), (4, 0, 3), (1, 2, 3)])
def test_no_steps_no_rows_and_one_step(shape, backend, scan_on_numpy):
    h, xs = torch.randn(shape[1:]), torch.randn(shape)
    carry, ys = scan(leaky, h, xs, backend=backend)
    assert ys.shape == shape
    torch.testing.assert_close(carry, loop(leaky, h, xs)[0] if shape[0] else h)


def row_by_row(step, init, xs, lengths, reset, reverse, axis):
    """Each row runs by itself, and padding is never touched. `axis` is the carry's batch."""
    finals, ys = [], []
    for row, length in enumerate(lengths):
        first = mapped(lambda leaf, row=row: leaf.narrow(axis, row, 1), init)
        carry, own = first, [torch.zeros(1, 5)] * len(xs)
        for t in range(length)[:: -1 if reverse else 1]:
            carry, own[t] = step(first if reset[t, row] else carry, xs[t, row : row + 1])
        finals.append(carry)
        ys.append(torch.stack(own))
    return mapped(lambda *rows: torch.cat(rows, axis), *finals), torch.cat(ys, 1)


@BACKENDS
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("given", ["lengths", "reset", "lengths reset"])
def test_lengths_and_resets(given, reverse, backend, scan_on_numpy):
    step, init, xs, parameters = STEPS["one_step_of_a_deep_lstm"]()
    lengths = [2, 4, 0] if "lengths" in given else [5] * 3
    reset = (torch.rand(5, 3) < 0.4) & ("reset" in given)
    xs.data[torch.arange(5)[:, None] >= torch.tensor(lengths)] = math.nan
    options = {k: v for k, v in {"lengths": lengths, "reset": reset}.items() if k in given}
    assert_same(
        lambda: scan(step, init, xs, reverse=reverse, backend=backend, **options),
        lambda: row_by_row(step, init, xs, lengths, reset, reverse, axis=1),
        [init, xs, parameters],
    )


@pytest.mark.parametrize("lengths", [[5, 3], [3]])
def test_the_rows_are_found_by_analysis(lengths, scan_on_numpy):
    """The state of two layers and two rows does not tell by its shape which axis is which."""
    step, init, xs, parameters = STEPS["one_step_of_a_deep_lstm"]()
    init, xs = mapped(lambda s: s[:, : len(lengths)], init), xs[:, : len(lengths)]
    reset = torch.eye(5, len(lengths)).roll(2, 0).bool()
    options = {"dim": 1, "lengths": lengths, "reset": reset.T, "backend": "cpu"}

    def run():
        carry, ys = scan(step, init, xs.transpose(0, 1), **options)
        return carry, ys.transpose(0, 1)

    assert_same(run, lambda: row_by_row(step, init, xs, lengths, reset, False, 1), parameters)


@BACKENDS
def test_padding_may_hold_any_token(backend, scan_on_numpy):
    embed, tokens = nn.Embedding(4, 5), torch.tensor([[1, 2, -100], [3, -100, -100]])
    step = lambda h, x: leaky(h, embed(x))  # noqa: E731
    h, _ = scan(step, torch.zeros(3, 5), tokens, lengths=[2, 1, 0], reverse=True, backend=backend)
    table = embed.weight
    torch.testing.assert_close(h, torch.stack([table[3] / 2 + table[1], table[2], 0 * table[0]]))


@pytest.mark.parametrize(
    "name", ["gru_cell_with_a_norm_and_a_head", "linear_attention_with_flat_heads"]
)
def test_new_numbers_of_steps_and_rows_compile_nothing(name, programs):
    step, init, xs, _ = STEPS[name]()
    for steps, rows in (5, 3), (2, 1), (7, 2), (3, 4), (4, 6), (3, 8):
        with torch.no_grad():
            scan(step, torch.randn(rows, init.shape[1]), torch.randn(steps, rows, xs.shape[2]))
    assert len(programs) == 1


def test_changed_weights_and_numbers_take_effect_and_compile_nothing(programs):
    weight, h, xs = normal(3, 3), normal(2, 3), normal(4, 2, 3)
    for rate, power in (0.3, 1.3), (1.0, 2.4), (0, 0.7), (-2, 1.1):
        weight.data.mul_(0.9)
        step = lambda h, x: (torch.tanh(rate * h @ weight + x.abs() ** power), h)  # noqa: B023, E731
        check(step, h, xs, [weight])
    assert len(programs) == 2  # training and inference


def test_a_changed_flag_takes_effect(scan_on_numpy):
    drop = nn.Dropout(0.5)
    for training in True, False, True:
        drop.train(training)
        check(lambda h, x: leaky(h, drop(x)), normal(2, 3), normal(4, 2, 3))


def test_the_step_is_run_twice_at_first_and_then_once(scan_on_numpy):
    calls = []

    def step(h, x):
        calls.append(None)
        return h.cos() + x, h

    for total in 2, 3, 4:
        scan(step, torch.zeros(2), torch.ones(50, 2), backend="cpu")
        assert len(calls) == total


def test_any_operator_may_act_on_what_the_step_closes_over(scan_on_numpy):
    generator, row = normal(3, 3), normal(3)

    def step(h, x):
        rotation = torch.matrix_exp(generator - generator.T)
        return h @ rotation.T + x * torch.fft.fft(row).abs() + row.expand(2, 3).mT.mT, generator

    check(step, normal(2, 3), normal(4, 2, 3), [generator, row])


def test_one_tensor_in_several_roles(scan_on_numpy):
    xs = normal(3, 3)
    check(lambda c, x: ((c[1], c[0] @ xs + x), xs[0]), (xs[1], xs[1]), xs)


@BACKENDS
def test_a_step_may_write_to_its_arguments(backend, scan_on_numpy):
    def step(h, x):
        h *= 0.5
        h += x.mul_(2)
        return h, h

    h, xs = torch.ones(2), torch.ones(3, 2)
    assert scan(step, h, xs, backend=backend)[1][:, 0].tolist() == [2.5, 3.25, 3.625]
    assert h.tolist() == [1, 1] and xs.eq(1).all()


def test_only_what_has_a_gradient_requires_one(scan_on_numpy):
    used, unused = normal(2), normal(2)

    def step(carry, x):
        return (carry[0] * used, carry[1] + x), (carry[0] * unused).detach()

    (h, total), ys = scan(step, (torch.ones(2), torch.ones(2)), torch.ones(3, 2), backend="cpu")
    assert (h.requires_grad, total.requires_grad, ys.requires_grad) == (True, False, False)
    h.sum().backward()
    assert unused.grad is None


@pytest.mark.parametrize(
    "draw",
    [
        lambda h: torch.rand_like(h),
        lambda h: torch.randn(h.shape),
        lambda h: torch.randn(3)[0],
        lambda h: torch.empty_like(h.T).uniform_(-2, 3).T,
        lambda h: torch.empty_like(h).normal_(1, 2),
        lambda h: torch.randint(5, h.shape) + torch.poisson(torch.ones(8)),
        lambda h: torch.native_dropout(h, 0.3, True)[0],
        lambda h: torch.empty_like(h).bernoulli_(h.detach().sigmoid()),
        lambda h: torch.multinomial(h.softmax(1), 3).sum(1, keepdim=True),
        lambda h: torch.multinomial(h.repeat(1, 9).exp(), 8, replacement=True) / 70,
        lambda h: torch.normal(h, h.abs()) + torch.normal(1.0, h.abs()),
    ],
)
def test_a_seed_gives_the_loops_own_random_numbers(draw, scan_on_numpy):
    check(lambda h, x: leaky(h, x * draw(h)), normal(2, 8), normal(5, 2, 8), reverse=True)


@pytest.mark.parametrize(
    "part",
    [
        lambda h: torch.matrix_exp(h.view(2, 2, 2) * torch.tensor([1e-3, 5]).view(2, 1, 1)).view(
            2, 4
        ),
        lambda h: torch.lgamma(h.exp() * 30) + torch.lgamma(h.sigmoid() / 100),
        lambda h: h + h.relu().norm(0.5, 1, True) + h.relu().norm(-2, 1, True),
        lambda h: h.cummax(1).values - h.median(1, keepdim=True).values,
        lambda h: h * torch.bucketize(h, torch.linspace(-1, 1, 100), right=True),
        lambda h: h + (h.detach() * 0 + 1) // 0.1 + torch.fmod(h * 0 - 1, 0.1) + (h * 0 + 1) % -0.1,
        lambda h: (
            h.relu() ** 1.7 + h.relu() ** torch.tensor([0, 1.0, 2, 3]) + h ** torch.tensor(3.0)
        ),
        lambda h: h + h.long().masked_fill(h > 0, 2.7) + (h.long() < 0.5),
        lambda h: nn.functional.max_pool1d(h[:, None], 3, 1, 1)[:, 0],
    ],
)
def test_operators_at_their_edges(part, scan_on_numpy):
    check(lambda h, x: (part(h + x).sin(), h), normal(2, 4), normal(3, 2, 4), tolerance=1e-8)


def test_a_generator_of_ones_own(scan_on_numpy):
    def run(scan):
        generator = torch.Generator().manual_seed(3)
        step = lambda h, _: leaky(h, torch.rand(2, generator=generator))  # noqa: E731
        return scan(step, torch.zeros(2), steps=5), generator.get_state()

    torch.testing.assert_close(run(scan), run(loop))


def test_a_scan_within_a_step_is_unrolled(scan_on_numpy):
    check(lambda h, x: scan(leaky, h, x), normal(2), normal(4, 3, 2))


H, XS = torch.zeros(2, 3), torch.zeros(4, 2, 3)


@BACKENDS
@pytest.mark.parametrize(
    ("step", "init", "xs", "options", "message"),
    [
        (leaky, H, {"a": XS, "b": XS[1:]}, {}, r"xs\['b'\] has 3 steps, but xs\['a'\] has 4"),
        (leaky, H, XS, {"steps": 5}, "xs has 4 steps, but steps is 5"),
        (leaky, H, None, {}, "steps must be given"),
        (leaky, H, None, {"steps": -1}, "steps must be between 0"),
        (leaky, H, [XS], {"dim": 3}, r"xs\[0\] of shape \(4, 2, 3\) has no axis 3"),
        (leaky, [H, "h"], XS, {}, r"init\[1\] must be a tensor.*got str"),
        (None, H, XS, {}, "step must be a function"),
        (leaky, H, XS, {"reverse": "yes"}, "reverse must be True or False"),
        (leaky, H[0], XS, {}, r"shape of carry from \(3,\) to \(2, 3\)"),
        (
            lambda c, x: ((x, x[0]), x),
            (H, H),
            XS,
            {},
            r"shape of carry\[1\] from \(2, 3\) to \(3,\)",
        ),
        (lambda c, x: (x, x), (H, H), XS, {}, "carry must be a tuple of 2 .* got a tensor"),
        (lambda c, x: ({"g": x}, x), {"h": H}, XS, {}, r"keys \['h'\] .* keys \['g'\]"),
        (lambda c, x: x, H, XS, {}, r"must return a pair \(carry, y\), got a Tensor"),
        (leaky, H, XS, {"lengths": [5, 1]}, "lengths must be between 0 and 4, got 5"),
        (leaky, H, XS, {"lengths": [1.5, 1]}, "lengths must be integers"),
        (leaky, H, XS, {"lengths": [[1, 1]]}, r"lengths must have the shape \[batch\]"),
        (leaky, H, XS, {"lengths": [1] * 5}, r"lengths has 5 rows, but init of shape \(2, 3\)"),
        (lambda h, x: (h, x.sum()), H, XS, {"lengths": [1, 2]}, "2 rows, but y of shape"),
        (leaky, H, XS, {"reset": torch.zeros(4, 2)}, "reset must be a tensor of booleans"),
        (leaky, H, XS, {"reset": torch.zeros(2, 4).bool()}, r"shape \[4, batch\], got \[2, 4\]"),
    ],
)
def test_bad_arguments(step, init, xs, options, message, backend):
    with pytest.raises((TypeError, ValueError), match=message):
        scan(step, init, xs, backend=backend, **options)


def test_an_unknown_back_end():
    with pytest.raises(ValueError, match="backend must be one of 'auto', 'cpu'"):
        scan(leaky, H, XS, backend="gpu")


def test_the_steps_own_error_comes_through_and_leaves_no_mode_behind():
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        scan(lambda h, x: (h @ x, h), H, XS)
    assert not torch._C._len_torch_dispatch_stack() and not torch._C._len_torch_function_stack()
