"""Fits a Kalman filter's noise levels by gradient descent through all of its steps.

The series is weekly carbon dioxide at Mauna Loa, 1958 to 2001 (C. D. Keeling and T. P. Whorf,
Scripps Institution of Oceanography), from statsmodels. Some weeks are missing. The model is a
level, its slope, and two harmonics of the year. Needs statsmodels.
"""

import argparse
import math
import time

import torch
from statsmodels.datasets import co2

import recurra.torch

torch.set_default_dtype(torch.float64)
WEEKS_A_YEAR = 365.25 / 7


def rotation(cycles_a_year):
    angle = 2 * math.pi * cycles_a_year / WEEKS_A_YEAR
    return torch.tensor([[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]])


MOVE = torch.block_diag(torch.tensor([[1.0, 1.0], [0.0, 1.0]]), rotation(1), rotation(2))
SENSE = torch.tensor([1.0, 0, 1, 0, 1, 0])


def filtered(series, log_noise, backend="auto"):
    """The last mean of the state; and for each week, its error of prediction and its cost."""
    process, measurement = log_noise[[0, 1, 2, 2, 2, 2]].exp().diag(), log_noise[3].exp()

    def step(belief, seen):
        mean, covariance = belief
        mean, covariance = MOVE @ mean, MOVE @ covariance @ MOVE.T + process
        is_seen = ~seen.isnan()
        error = torch.where(is_seen, seen - SENSE @ mean, 0)
        variance = SENSE @ covariance @ SENSE + measurement
        gain = is_seen * (covariance @ SENSE) / variance
        belief = mean + gain * error, covariance - variance * torch.outer(gain, gain)
        return belief, (error, is_seen * (error**2 / variance + variance.log()) / 2)

    init = series[0] * torch.eye(6)[0], 10 * torch.eye(6)
    (mean, _), (errors, costs) = recurra.torch.scan(step, init, series, backend=backend)
    return mean, errors, costs


def seconds_a_gradient(series, log_noise, backend):
    start = time.perf_counter()
    filtered(series, log_noise, backend)[2].mean().backward()
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=200, help="steps of the optimiser")
    options = parser.parse_args()

    series = torch.tensor(co2.load().data["co2"].to_numpy())
    log_noise = torch.zeros(4, requires_grad=True)
    optimiser = torch.optim.Adam([log_noise], lr=0.3, betas=(0.9, 0.9))
    for update in range(options.updates + 1):
        mean, errors, costs = filtered(series, log_noise)
        if update % max(1, options.updates // 5) == 0:
            spread = errors[~series.isnan()].square().mean().sqrt()
            print(f"update {update:4}  next week's prediction is off by {spread:.3f} ppm")
        optimiser.zero_grad()
        costs.mean().backward()
        optimiser.step()
    print(f"At the end of 2001 the level rises by {mean[1] * WEEKS_A_YEAR:.2f} ppm a year.")
    ours, loop = (seconds_a_gradient(series, log_noise, name) for name in ("auto", "loop"))
    print(f"A gradient over all weeks takes {ours * 1e3:.1f} ms, or {loop * 1e3:.0f} ms as a loop.")


if __name__ == "__main__":
    main()
