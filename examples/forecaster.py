"""Trains one forecaster twice, stock and accelerated, and plots both forecasts and losses.

The series is weekly carbon dioxide at Mauna Loa, 1958 to 2001 (C. D. Keeling and T. P. Whorf,
Scripps Institution of Oceanography), from statsmodels. Needs matplotlib and statsmodels.
"""

import argparse
import copy
import time

import numpy as np
import torch
from matplotlib.figure import Figure
from rich.progress import track
from statsmodels.datasets import co2
from torch import nn

import recurra.torch

HIDDEN, BATCH = 64, 32
PAST, HORIZON = 156, 104  # weeks that the model reads, and weeks that it forecasts
SETTLING = 52  # weeks of a window before the model can know the season


class Forecaster(nn.Module):
    """From the weekly changes so far, the rise over each of the weeks to come."""

    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(1, HIDDEN, batch_first=True)
        self.head = nn.Linear(HIDDEN, HORIZON)

    def forward(self, levels):
        return self.head(self.gru(levels.diff()[..., None])[0][:, SETTLING:])


def train(name, model, levels, updates):
    """The seconds passed and the loss at each update."""
    windows = levels.unfold(0, 1 + PAST + HORIZON, 1)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, updates)
    random = torch.Generator().manual_seed(0)
    model(windows[:BATCH, :-HORIZON]).sum().backward()  # compiles, so it is left out of the time
    history, start = [], time.perf_counter()
    for _ in track(range(updates), f"{name:12}"):
        batch = windows[torch.randint(len(windows), (BATCH,), generator=random)]
        future = batch[:, 1 + SETTLING :].unfold(1, 1 + HORIZON, 1)
        loss = nn.functional.mse_loss(model(batch[:, :-HORIZON]), future[..., 1:] - future[..., :1])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        decay.step()
        history.append((time.perf_counter() - start, loss.item()))
    return np.array(history).T


def plot(series, runs, path):
    figure = Figure(figsize=(11, 4), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(3, 2))
    left.plot(series[-PAST - HORIZON :], color="0.6", label="measured")
    left.axvline(series.index[-HORIZON], color="0.8", linestyle=":")
    for (name, (forecast, seconds, losses)), style in zip(runs.items(), ("-", "--"), strict=True):
        left.plot(series.index[-HORIZON:], forecast, style, linewidth=2, label=name)
        right.plot(seconds, losses, label=f"{name}, {seconds[-1]:.1f} s")
    left.set(title="Two unseen years, forecast at once", ylabel="CO₂ at Mauna Loa (ppm)")
    right.set(title="The same updates", xlabel="seconds", ylabel="mean squared error", yscale="log")
    left.legend()
    right.legend()
    figure.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=300, help="steps of the optimiser")
    parser.add_argument("--plot", default="forecast.png", help="the picture to write")
    options = parser.parse_args()
    if options.updates < 1:
        parser.error("--updates must be at least 1")

    series = co2.load_pandas().data["co2"].interpolate()
    known, unseen = torch.tensor(series.to_numpy(np.float32)).split(len(series) - HORIZON)
    torch.manual_seed(0)
    stock = Forecaster()
    models = {"stock": stock, "accelerated": recurra.torch.accelerate(copy.deepcopy(stock))}

    runs = {}
    for name, model in models.items():
        seconds, losses = train(name, model, known, options.updates)
        with torch.no_grad():
            forecast = known[-1] + model(known[None, -1 - PAST :])[0, -1]
        error = (forecast - unseen).abs().mean()
        print(f"{name}: {seconds[-1]:.1f} s, forecast off by {error:.2f} ppm on average")
        runs[name] = forecast.numpy(), seconds, losses
    print(f"repeating the last value: off by {(known[-1] - unseen).abs().mean():.2f} ppm")
    plot(series, runs, options.plot)
    print(f"wrote {options.plot}")


if __name__ == "__main__":
    main()
