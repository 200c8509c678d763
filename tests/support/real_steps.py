"""Steps as people write them in many fields. Each gives (step, init, xs, parameters)."""

import math

import torch
import torch.nn.functional as F
from torch import distributions, nn

from scan_oracle import normal, uniform

T, B = 5, 3
STEPS = {}


def case(make):
    STEPS[make.__name__] = make
    return make


def parameters_of(*parts):
    return [
        p for part in parts for p in (part.parameters() if isinstance(part, nn.Module) else [part])
    ]


class FastSigmoidSpike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v, slope):
        ctx.save_for_backward(v)
        ctx.slope = slope
        return (v > 0).to(v.dtype)

    @staticmethod
    def backward(ctx, gradient):
        (v,) = ctx.saved_tensors
        return gradient.clone() / (ctx.slope * v.abs() + 1) ** 2, None


class BoxcarSpike(torch.autograd.Function):
    @staticmethod
    def forward(v, threshold):
        spikes = torch.zeros_like(v)
        spikes[v > threshold] = 1.0
        return spikes

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, gradient):
        v, threshold = ctx.saved_tensors
        passed = gradient.clone()
        passed[(v - threshold).abs() > 0.5] = 0
        return passed, -passed


class ClippedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-0.3, 0.3)


@case
def gru_cell_with_a_norm_and_a_head():
    cell, norm, head = nn.GRUCell(4, 6), nn.LayerNorm(6), nn.Linear(6, 2)

    def step(h, x):
        h = norm(cell(x, h))
        return h, head(h)

    return step, normal(B, 6), normal(T, B, 4), parameters_of(cell, norm, head)


@case
def stacked_cells_with_dropout():
    first, second, drop = nn.LSTMCell(4, 5), nn.RNNCell(5, 3, nonlinearity="relu"), nn.Dropout(0.3)

    def step(carry, x):
        lower = first(drop(x), carry["lower"])
        upper = second(drop(lower[0]), carry["upper"])
        return {"lower": lower, "upper": upper}, upper

    init = {"lower": (normal(B, 5), normal(B, 5)), "upper": normal(B, 3)}
    return step, init, normal(T, B, 4), parameters_of(first, second)


@case
def one_step_of_a_deep_lstm():
    layer = nn.LSTM(4, 5, 2, batch_first=True)

    def step(state, x):
        y, state = layer(x.unsqueeze(1), state)
        return state, y.squeeze(1)

    return step, (normal(2, B, 5), normal(2, B, 5)), normal(T, B, 4), parameters_of(layer)


@case
def one_step_of_a_gru():
    layer = nn.GRU(4, 5)
    return (
        (lambda h, x: layer(x[None], h)[::-1]),
        normal(1, B, 5),
        normal(T, B, 4),
        parameters_of(layer),
    )


@case
def convolutional_lstm():
    gates, norm = nn.Conv2d(3, 8, 3, padding=1), nn.GroupNorm(2, 8)

    def step(carry, frame):
        h, c = carry
        i, f, g, o = norm(gates(torch.cat([frame, h], 1))).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        return (h, c), h.mean((2, 3))

    init = normal(B, 2, 4, 5), normal(B, 2, 4, 5)
    return step, init, normal(T, B, 1, 4, 5), parameters_of(gates, norm)


@case
def adaptive_spiking_neurons():
    recurrent, decay = nn.Linear(6, 6, bias=False), uniform(0.5, 1.1, 6)

    def step(carry, current):
        v, adaptation, spikes = carry
        adaptation = 0.95 * adaptation + 0.05 * spikes
        v = decay.clamp(0, 1) * v * (1 - spikes.detach()) + current + recurrent(spikes)
        spikes = FastSigmoidSpike.apply(v - (0.3 + 1.8 * adaptation), 5.0)
        return (v, adaptation, spikes), spikes

    zero = torch.zeros(B, 6)
    return step, (zero, zero, zero), normal(T, B, 6), parameters_of(recurrent, decay)


@case
def refractory_neurons_with_a_learned_threshold():
    threshold = uniform(0.1, 0.5, 6)

    def step(carry, current):
        v, rest = carry
        v = torch.where(rest > 0, v, 0.9 * ClippedGradient.apply(v) + current)
        spikes = BoxcarSpike.apply(v, threshold)
        rest = (rest - 1).clamp(min=0).masked_fill(spikes.bool(), 2)
        return (v - spikes * threshold, rest), (spikes, v)

    return step, (normal(B, 6), torch.zeros(B, 6, dtype=torch.long)), normal(T, B, 6), [threshold]


@case
def hodgkin_huxley():
    conductances = uniform(0.9, 1.1, 3)

    def step(carry, current):
        v, m, h, n = carry.unbind(-1)
        rates = [
            (0.1 * (v + 40) / -torch.expm1(-(v + 40) / 10), 4 * torch.exp(-(v + 65) / 18)),
            (0.07 * torch.exp(-(v + 65) / 20), torch.sigmoid((v + 35) / 10)),
            (0.01 * (v + 55) / (1 - torch.exp(-(v + 55) / 10)), 0.125 * torch.exp(-(v + 65) / 80)),
        ]
        sodium, potassium, leak = conductances
        change = torch.empty_like(carry)
        change[:, 0] = current - 120 * sodium * m**3 * h * (v - 50)
        change[:, 0] -= 36 * potassium * n**4 * (v + 77) + 0.3 * leak * (v + 54.4)
        for k, (gate, (opening, closing)) in enumerate(zip((m, h, n), rates, strict=True), 1):
            change[:, k] = opening * (1 - gate) - closing * gate
        return carry + 0.02 * change, v

    return step, torch.tensor([-65, 0.05, 0.6, 0.3]).repeat(B, 1), normal(T, B), [conductances]


@case
def gaussian_world_model():
    cell, prior, posterior = nn.GRUCell(5, 6), nn.Linear(6, 6), nn.Linear(10, 6)

    def belief(statistics):
        mean, spread = statistics.chunk(2, -1)
        return distributions.Independent(distributions.Normal(mean, F.softplus(spread) + 0.1), 1)

    def step(carry, x):
        (h, z), (action, seen) = carry, x
        h = cell(F.elu(torch.cat([z, action], -1)), h)
        p, q = belief(prior(h)), belief(posterior(torch.cat([h, seen], -1)))
        z = q.rsample()
        return (h, z), {"z": z, "kl": distributions.kl_divergence(q, p), "log": p.log_prob(z)}

    xs = normal(T, B, 2), normal(T, B, 4)
    return step, (normal(B, 6), normal(B, 3)), xs, parameters_of(cell, prior, posterior)


@case
def categorical_world_model():
    core = nn.Sequential(nn.Linear(20, 18, bias=False), nn.RMSNorm(18), nn.SiLU())
    head = nn.Linear(6, 12)

    def step(carry, x):
        (h, z), (action, first) = carry, x
        h = h * (~first)[:, None]
        reset, candidate, update = core(torch.cat([h, z.flatten(1), action], -1)).split(6, -1)
        h = torch.lerp(h, torch.tanh(reset.sigmoid() * candidate), torch.sigmoid(update - 1))
        probabilities = 0.99 * head(h).view(-1, 3, 4).softmax(-1) + 0.01 / 4
        belief = distributions.OneHotCategoricalStraightThrough(logits=probabilities.log())
        z = belief.rsample()
        return (h, z), (z, belief.entropy())

    xs = normal(T, B, 2), torch.rand(T, B) < 0.3
    return step, (normal(B, 6), normal(B, 3, 4)), xs, parameters_of(core, head)


@case
def stochastic_volatility():
    rate, level, shake = uniform(0.5, 1, 3)

    def step(carry, _):
        price, variance = carry
        root = variance.clamp(min=1e-6).sqrt()
        price = price * torch.exp(root * 0.1 * torch.randn_like(price) - variance * 0.005)
        variance = variance + 0.01 * rate * (level - variance) + shake * root * torch.randn(B) * 0.1
        return (price * (1 + 0.1 * torch.bernoulli(torch.sigmoid(price))), variance), price

    return step, (uniform(1, 2, B), uniform(0.1, 1, B)), torch.arange(T), [rate._base]


@case
def hbv_rainfall_runoff():
    p = uniform(0.2, 0.9, B, 7)

    def step(stores, weather):
        (snow, soil, upper, lower), (rain, temperature, demand) = stores, weather.unbind(-1)
        melt_rate, capacity, shape, limit, quick, slow, seepage = p.unbind(-1)
        snow = snow + rain * (temperature < 0.5).float()
        melt = torch.min(torch.clamp(melt_rate * (temperature - 0.5), min=0.0), snow)
        water = rain * (temperature >= 0.5) + melt
        recharge = water * torch.clamp((soil / capacity) ** (1 + 3 * shape), 0, 1)
        soil = soil + water - recharge
        soil = soil - torch.minimum(soil, demand * (soil / (limit * capacity)).clamp(max=1))
        upper = upper + recharge
        percolation = torch.min(upper, seepage)
        flow = quick * (upper - percolation) ** 1.5 + slow * lower
        return (snow - melt, soil, (1 - quick) * (upper - percolation), lower + percolation), flow

    return step, tuple(torch.zeros(B) for _ in range(4)), uniform(0, 1, T, B, 3), [p]


@case
def gr4j_with_a_unit_hydrograph():
    capacity, ordinates = uniform(2, 3, B), uniform(0, 0.3, B, 4)

    def step(carry, rain):
        store, pending = carry
        level, wet = store / capacity, torch.tanh(rain / capacity)
        kept = capacity * (1 - level**2) * wet / (1 + level * wet)
        seepage = store * (1 - (1 + (4 / 9 * level) ** 4) ** -0.25)
        pending = F.pad(pending[:, 1:], (0, 1)) + ordinates * (rain - kept + seepage)[:, None]
        return (store + kept - seepage, pending), pending[:, 0]

    return step, (uniform(0, 1, B), torch.zeros(B, 4)), uniform(0, 2, T, B), [capacity, ordinates]


@case
def normalised_adaptive_filter():
    rate = uniform(0.1, 0.5)

    def step(carry, x):
        (weights, taps), (sample, wanted) = carry, x
        taps = torch.roll(taps, 1, -1)
        taps[:, 0] = sample
        error = wanted - (weights * taps).sum(-1)
        change = rate * error[:, None] * taps / (taps.square().sum(-1, keepdim=True) + 1e-3)
        return (weights + change, taps), error

    return step, (normal(B, 4), normal(B, 4)), (normal(T, B), normal(T, B)), [rate]


@case
def compressor_and_oscillator():
    attack, release = uniform(0.1, 0.3), uniform(0.8, 0.9)

    def step(carry, sample):
        level, phase = carry
        rate = torch.where(sample.abs() > level, attack, release)
        level = rate * level + (1 - rate) * sample.abs()
        gain = 10 ** (-F.relu(20 * torch.log10(level + 1e-5) + 12) / 40)
        phase = (phase + 3 * torch.atan2(sample, level)) % (2 * math.pi)
        return (level, phase), gain * torch.sin(phase)

    return step, (uniform(0, 1, B), torch.zeros(B)), normal(T, B), [attack, release]


@case
def holt_winters():
    smoothing = normal(3)

    def step(carry, seen):
        (level, trend, seasons), (a, b, c) = carry, smoothing.sigmoid()
        new = a * (seen - seasons[:, 0]) + (1 - a) * (level + trend)
        season = c * (seen - new) + (1 - c) * seasons[:, 0]
        seasons = torch.cat([seasons[:, 1:], season.unsqueeze(1)], 1)
        return (new, b * (new - level) + (1 - b) * trend, seasons), new + seasons[:, 0]

    return step, (normal(B), normal(B), normal(B, 4)), normal(T, B), [smoothing]


@case
def ring_buffer_delay():
    feedback = uniform(0.3, 0.6)

    def step(carry, sample):
        line, t = carry
        out = sample + feedback * line[:, t % 3]
        line = line.clone()
        line[:, t % 3] = out
        return (line, t + 1), out

    return step, (normal(B, 3), torch.tensor(0)), normal(T, B), [feedback]


def _kalman(update, rows=(B,)):
    move, sense, process, noise = normal(4, 4, scale=0.4), normal(2, 4), normal(4), normal(2)

    def step(carry, seen):
        mean, spread = carry
        mean, spread = mean @ move.T, move @ spread @ move.T + torch.diag(process.exp())
        surprise = seen - mean @ sense.T
        gain, score = update(
            sense @ spread @ sense.T + noise.exp().diag(), sense @ spread, surprise
        )
        mean = mean + (gain @ surprise.unsqueeze(-1)).squeeze(-1)
        spread = (torch.eye(4) - gain @ sense) @ spread
        return (mean, (spread + spread.mT) / 2), (mean, score)

    init = normal(B, 4), torch.eye(4).expand(*rows, 4, 4)
    return step, init, normal(T, B, 2), [move, sense, process, noise]


@case
def kalman_filter_by_inverse():
    return _kalman(lambda s, cross, _: (cross.mT @ torch.linalg.inv(s), torch.logdet(s)))


@case
def kalman_filter_with_one_covariance():
    return _kalman(lambda s, cross, _: (torch.linalg.solve(s, cross).T, torch.det(s)), rows=())


@case
def kalman_filter_by_cholesky():
    def update(s, cross, surprise):
        score = distributions.MultivariateNormal(torch.zeros(2), s).log_prob(surprise)
        return torch.cholesky_solve(cross, torch.linalg.cholesky(s)).mT, score

    return _kalman(update)


@case
def extended_kalman_filter_of_a_pendulum():
    gravity = uniform(9, 10)

    def step(carry, seen):
        state, spread = carry
        angle, speed = state[:, 0], state[:, 1]
        slope = torch.eye(2).repeat(len(state), 1, 1)
        slope[:, 0, 1], slope[:, 1, 0] = 0.1, -0.1 * gravity * angle.cos()
        state = torch.stack([angle + 0.1 * speed, speed - 0.1 * gravity * angle.sin()], -1)
        spread = slope.bmm(spread).bmm(slope.transpose(1, 2)) + torch.diag_embed(state**2 / 100)
        gain = spread[:, :, 0] / (spread[:, :1, 0] + 0.5)
        is_missing = seen.isnan()[:, None]
        state = state + torch.where(
            is_missing, 0, gain * (seen.nan_to_num() - state[:, 0])[:, None]
        )
        spread = spread - ~is_missing[..., None] * torch.einsum("bi,bj->bij", gain, spread[:, 0])
        return (state, spread), spread.diagonal(dim1=1, dim2=2).sum(-1)

    seen = torch.randn(T, B).masked_fill(torch.rand(T, B) < 0.3, math.nan)
    return step, (normal(B, 2), torch.eye(2).repeat(B, 1, 1)), seen, [gravity]


@case
def particle_filter():
    drift = uniform(0.5, 1)

    def step(particles, seen):
        particles = torch.normal(drift * particles, 0.3) + 0.1 * particles
        weights = torch.softmax(-((particles - seen[:, None]) ** 2), -1)
        marks = (torch.arange(6) + torch.rand(B, 1)) / 6
        chosen = torch.searchsorted(weights.cumsum(-1), marks).clamp(max=5)
        return particles.gather(1, chosen), (weights * particles).sum(-1)

    return step, normal(B, 6), normal(T, B), [drift]


@case
def liquid_time_constants():
    weight, middle, width, reversal = (normal(5, 5) for _ in range(4))
    capacitance, leak = normal(5), normal(5)

    def step(v, x):
        current, elapsed = x
        inertia = F.softplus(capacitance) / (elapsed / 3)
        for _ in range(3):
            opening = F.softplus(weight) * torch.sigmoid(width * (v.unsqueeze(-1) - middle))
            above = inertia * v + (opening * reversal).sum(1) + current
            v = above / (inertia + F.softplus(leak) + opening.sum(1) + 1e-8)
        return v, v[:, :2]

    xs = normal(T, B, 5), uniform(0.5, 1, T, B, 1)
    return step, normal(B, 5), xs, [weight, middle, width, reversal, capacitance, leak]


@case
def neural_ode_by_runge_kutta():
    field, times = nn.Sequential(nn.Linear(3, 8), nn.GELU(), nn.Linear(8, 3)), uniform(0, 0.2, T)

    def step(y, dt):
        k1 = field(y)
        k2 = field(y + dt / 2 * k1)
        k3 = field(y + dt / 2 * k2)
        y = y + dt / 6 * (k1 + 2 * k2 + 2 * k3 + field(y + dt * k3))
        return y, y

    return step, normal(B, 3), times, parameters_of(field)


@case
def hamiltonian_with_autograd_inside():
    energy = nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, 4), nn.Softplus())

    def step(carry, push):
        q, p = carry
        with torch.enable_grad():
            at = q if q.requires_grad else q.detach().requires_grad_()
            (force,) = torch.autograd.grad(energy(at).sum(), at, create_graph=True)
        p = p - 0.1 * force + push
        return (q + 0.1 * p, p), q

    return step, (normal(B, 2), normal(B, 2)), normal(T, B, 2), parameters_of(energy)


@case
def greedy_decoder_with_attention():
    embed, cell, out = nn.Embedding(7, 4, padding_idx=0), nn.GRUCell(10, 6), nn.Linear(6, 7)
    memory, padding = normal(B, 4, 6), torch.arange(4) >= torch.tensor([[4], [2], [3]])

    def step(carry, _):
        h, token, done = carry
        scores = torch.bmm(memory, h.unsqueeze(2)).squeeze(2).masked_fill(padding, -math.inf)
        context = torch.einsum("bs,bsn->bn", scores.softmax(-1), memory)
        h = cell(torch.cat([embed(token), context], -1), h)
        logs = F.log_softmax(out(h), -1)
        token = torch.where(done, 0, logs.argmax(-1))
        return (h, token, done | (token == 2)), (token, logs[torch.arange(len(h)), token])

    init = normal(B, 6), torch.ones(B, dtype=torch.long), torch.zeros(B, dtype=torch.bool)
    return step, init, torch.arange(T), parameters_of(embed, cell, out, memory)


@case
def decoder_with_scheduled_sampling():
    embed, attend, out = nn.Embedding(7, 6), nn.MultiheadAttention(6, 2), nn.Linear(6, 7)
    memory = normal(4, B, 6)

    def step(carry, truth):
        h, token = carry
        h = h + attend((h + embed(token))[None], memory, memory, need_weights=False)[0][0]
        best, tokens = out(h).topk(3)
        guess = tokens.gather(1, torch.multinomial(best.softmax(-1), 1)).squeeze(1)
        token = torch.where(torch.rand(B) < 0.5, truth, guess)
        return (h, token), F.cross_entropy(out(h), truth, reduction="none")

    init = normal(B, 6), torch.ones(B, dtype=torch.long)
    return step, init, torch.randint(7, (T, B)), parameters_of(embed, attend, out, memory)


@case
def viterbi():
    transitions = normal(4, 4)

    def step(score, x):
        emission, live = x
        best, before = (score.unsqueeze(2) + transitions + emission.unsqueeze(1)).max(dim=1)
        return torch.where(live.unsqueeze(1), best, score), before

    return step, normal(B, 4), (normal(T, B, 4), torch.rand(T, B) < 0.8), [transitions]


@case
def backtracking():
    def step(tag, before):
        return before.gather(1, tag[:, None])[:, 0], tag

    return step, torch.randint(4, (B,)), torch.randint(4, (T, B, 4)), []


@case
def ctc_forward():
    labels = torch.randint(4, (B, 5))

    def step(alpha, logs):
        earlier = F.pad(alpha, (2, 0), value=-1e4)
        alpha = torch.logaddexp(alpha, torch.logaddexp(earlier[:, 1:-1], earlier[:, :-2]))
        return alpha + logs.gather(1, labels), None

    return step, normal(B, 5), normal(T, B, 4), []


@case
def neural_turing_machine():
    control = nn.Linear(7, 18)

    def step(carry, x):
        memory, focus, read = carry
        parts = control(torch.cat([x, read], 1)).split([4, 4, 4, 3, 1, 1, 1], 1)
        key, erase, add, shift, strength, gate, sharpness = parts
        found = F.softmax(F.softplus(strength) * F.cosine_similarity(memory, key[:, None], -1), 1)
        focus = gate.sigmoid() * found + (1 - gate.sigmoid()) * focus
        around = torch.cat([focus[:, -1:], focus, focus[:, :1]], 1).unfold(1, 3, 1)
        focus = (around * shift.softmax(1)[:, None]).sum(-1) ** (1 + F.softplus(sharpness))
        focus = F.normalize(focus, p=1, dim=1)
        memory = memory * (1 - focus[..., None] @ erase.sigmoid()[:, None])
        memory = torch.baddbmm(memory, focus[..., None], add[:, None])
        read = (focus[:, None] @ memory)[:, 0]
        return (memory, focus, read), read

    init = normal(B, 5, 4), uniform(0.1, 0.3, B, 5), normal(B, 4)
    return step, init, normal(T, B, 3), parameters_of(control)


@case
def memory_allocation():
    def step(usage, demand):
        ordered, order = usage.sort(-1)
        before = torch.cumprod(F.pad(ordered[:, :-1], (1, 0), value=1.0), -1)
        allocation = torch.zeros_like(usage).scatter(1, order, (1 - ordered) * before)
        return usage + demand * allocation * (1 - usage), allocation

    return step, uniform(0, 1, B, 6), uniform(0, 1, T, B, 1), []


@case
def linear_attention_with_flat_heads():
    project, decay = nn.Linear(8, 24), uniform(0.5, 1, 2, 1, 1)

    def step(state, x):
        q, k, v = project(x).view(len(x), 3, 2, 4).unbind(1)
        heads = (
            decay * state.view(-1, 2, 4, 4) + F.normalize(k, dim=-1)[..., None] * v[..., None, :]
        )
        return heads.flatten(1), (q[..., None, :] @ heads).reshape(-1, 8)

    return step, normal(B, 32), normal(T, B, 8), parameters_of(project, decay)


@case
def complex_linear_recurrent_unit():
    radius, angle = normal(5), normal(5)
    into, out = (torch.randn(5, n, dtype=torch.cdouble, requires_grad=True) for n in (4, 2))

    def step(h, x):
        h = torch.exp(-radius.exp() + 1j * angle) * h + x.to(h.dtype) @ into.T
        return h, ((h @ out).real, (h * h.conj() * 0.5j).imag + h.abs())

    return step, torch.zeros(B, 5, dtype=torch.cdouble), normal(T, B, 4), [radius, angle, into, out]


@case
def advantages_and_traces():
    def step(carry, x):
        (advantage, next_value), (reward, value, done, ratio) = carry, x
        live = 1.0 - done.float()
        error = ratio.clamp(max=1) * (reward + 0.99 * next_value * live - value)
        advantage = error + 0.99 * 0.95 * live * advantage
        return (advantage, value), advantage

    xs = normal(T, B), normal(T, B), torch.rand(T, B) < 0.3, uniform(0.5, 2, T, B)
    return step, (torch.zeros(B), normal(B)), xs, []


@case
def q_learning_of_a_bandit():
    rate, sharpness = uniform(0.1, 0.9, B), uniform(1, 2)

    def step(values, x):
        (action, reward), rows = x, torch.arange(len(values))
        score = distributions.Categorical(logits=sharpness * values).log_prob(action)
        values = values.clone()
        values[rows, action] += rate * (reward - values[rows, action])
        return values, score

    return step, normal(B, 4), (torch.randint(4, (T, B)), normal(T, B)), [rate, sharpness]


@case
def policy_rollout():
    policy = nn.Sequential(nn.Linear(3, 6), nn.LeakyReLU(), nn.Linear(6, 2))

    def step(carry, wind):
        state, alive, age = carry
        push = F.gumbel_softmax(policy(state), hard=True) @ torch.tensor([-0.5, 0.5])
        moved = state + 0.3 * torch.linalg.cross(state, wind) + push[:, None]
        alive = alive & (moved.norm(dim=-1) < 2.5)
        return (torch.where(alive[:, None], moved, state), alive, age + alive), alive * push

    init = normal(B, 3), torch.ones(B, dtype=torch.bool), torch.zeros(B, dtype=torch.int32)
    return step, init, normal(T, B, 3), parameters_of(policy)
