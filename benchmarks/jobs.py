"""What whole jobs in real libraries gain: stock against `accelerate`, and against `enable()`.

    python benchmarks/jobs.py [JOB ...] [--ways WAY ...] [--threads 1] [--rounds 3] [--cpu-time]

A job is the library's own `learn`, `fit` or training epoch, with all its overhead, on made-up data.
Each way runs once briefly, so that its kernels are compiled. Then the ways take turns, each time on
a new model with the same seed, and the figure is the median. "Difference" is the distance from
stock's weights afterwards, as a share of how far training moved them beyond the brief run.
The libraries are those of `make test-full`.
"""

import argparse
import contextlib
import logging
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

import recurra.torch

WAYS = "stock", "accelerate", "enable"
MOST_DIFFERENCE = 0.02


class Job(NamedTuple):
    model: object  # for `accelerate`; None if there is nothing to give it
    train: Callable[[], object]
    weights: Callable[[], object]  # an iterable of tensors


def waves(*shape):
    """Noisy sines along the second axis."""
    generator = np.random.default_rng(0)
    steps = np.arange(shape[1]).reshape(-1, *[1] * (len(shape) - 2))
    speeds = generator.uniform(0.05, 0.5, (shape[0], 1, *shape[2:]))
    return (np.sin(steps * speeds) + generator.normal(0, 0.1, shape)).astype(np.float32)


def sb3(brief, environments=1, steps=384):
    """sb3-contrib RecurrentPPO `learn`: CartPole, its defaults (two LSTMs of 256)"""
    from sb3_contrib import RecurrentPPO
    from stable_baselines3.common.env_util import make_vec_env

    env = make_vec_env("CartPole-v1", environments)
    model = RecurrentPPO("MlpLstmPolicy", env, n_epochs=1 if brief else 10, seed=0, device="cpu")
    return Job(model, lambda: model.learn(1 if brief else steps), model.policy.parameters)


def sb3_parallel(brief):
    """The same with four environments"""
    return sb3(brief, 4, 512)


def keras_job(layers, x, y, brief):
    import keras

    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input(x.shape[1:], dtype=x.dtype), *layers(keras.layers)])
    model.compile("adam", "mse")
    rows = 32 if brief else len(x)
    return Job(model, lambda: model.fit(x[:rows], y[:rows], verbose=0), model.parameters)


def keras_series(kind, brief):
    def layers(layers):
        rnn = getattr(layers, kind)
        return rnn(64, return_sequences=True), rnn(64), layers.Dense(1)

    x = waves(512, 101, 8)
    return keras_job(layers, x[:, :-1], x[:, -1, :1], brief)


def keras_lstm(brief):
    """Keras `fit`: two LSTMs of 64, 100 steps, batch 32"""
    return keras_series("LSTM", brief)


def keras_gru(brief):
    """Keras `fit`: two GRUs of 64, 100 steps, batch 32"""
    return keras_series("GRU", brief)


def keras_text(brief, **options):
    """Keras `fit`: masked embedding, Bidirectional LSTM of 64, up to 100 steps"""

    def layers(layers):
        rnn = layers.Bidirectional(layers.LSTM(64, **options))
        return layers.Embedding(1000, 32, mask_zero=True), rnn, layers.Dense(1)

    generator = np.random.default_rng(0)
    x = generator.integers(1, 1000, (256, 100), np.int32)
    x[np.arange(100) >= generator.integers(20, 101, (len(x), 1))] = 0
    return keras_job(layers, x, x[:, :1] / 1000, brief)


def keras_dropout(brief):
    """The same with `dropout` and `recurrent_dropout`"""
    return keras_text(brief, dropout=0.2, recurrent_dropout=0.2)


def trainer_options(batches):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return quiet | {"accelerator": "cpu", "limit_train_batches": batches}


def deepar(brief):
    """pytorch-forecasting DeepAR `fit`: two LSTM layers of 64, up to 96 + 24 steps, batch 64"""
    import lightning
    import pandas as pd
    from pytorch_forecasting import DeepAR, TimeSeriesDataSet

    values = waves(8, 300)
    series, steps = np.indices(values.shape).reshape(2, -1)
    data = TimeSeriesDataSet(
        pd.DataFrame({"series": series, "step": steps, "value": values.ravel()}),
        time_idx="step",
        target="value",
        group_ids=["series"],
        min_encoder_length=48,
        max_encoder_length=96,
        max_prediction_length=24,
        time_varying_unknown_reals=["value"],
    )
    model = DeepAR.from_dataset(data, hidden_size=64, dropout=0.0, optimizer="adam")
    options = trainer_options(1 if brief else 10)
    trainer = lightning.Trainer(max_epochs=1, enable_checkpointing=False, **options)
    return Job(model, lambda: trainer.fit(model, data.to_dataloader()), model.parameters)


def darts(brief, kind="LSTM"):
    """darts RNNModel `fit`: an LSTM of 64, 96 steps, batch 32"""
    from darts import TimeSeries
    from darts.models import RNNModel

    options = {"pl_trainer_kwargs": trainer_options(1 if brief else 30), "random_state": 0}
    model = RNNModel(48, kind, hidden_dim=64, training_length=96, n_epochs=1, **options)
    series = TimeSeries.from_values(waves(1, 2000)[0])
    return Job(None, lambda: model.fit(series), lambda: model.model.parameters())


def darts_gru(brief):
    """darts RNNModel `fit`: a GRU of 64, 96 steps, batch 32"""
    return darts(brief, "GRU")


class Forecaster(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn, self.head = kind(8, 64, 2, batch_first=True), nn.Linear(64, 8)

    def forward(self, x):
        return self.head(self.rnn(x)[0])


def epoch(model, brief):
    optimizer, batches = torch.optim.Adam(model.parameters()), waves(32 if brief else 960, 101, 8)

    def train():
        for batch in torch.from_numpy(batches).split(32):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(batch[:, :-1]), batch[:, 1:]).backward()
            optimizer.step()

    return Job(model, train, model.parameters)


def torch_lstm(brief):
    """A PyTorch epoch: two LSTM layers of 64, 100 steps, batch 32"""
    return epoch(Forecaster(nn.LSTM), brief)


def torch_gru(brief):
    """A PyTorch epoch: two GRU layers of 64, 100 steps, batch 32"""
    return epoch(Forecaster(nn.GRU), brief)


def torchscript(brief):
    """The same GRU in TorchScript"""
    return epoch(torch.jit.script(Forecaster(nn.GRU)), brief)._replace(model=None)


KERAS = keras_lstm, keras_gru, keras_text, keras_dropout
JOBS = sb3, sb3_parallel, *KERAS, deepar, darts, darts_gru, torch_lstm, torch_gru, torchscript


def flat(job):
    return torch.cat([weight.detach().flatten() for weight in job.weights()])


def run(make, way, clock, brief=False):
    """The seconds that training took, and the weights afterwards, if the way applies."""
    torch.manual_seed(0)
    job = make(brief)
    if way == "accelerate":
        if job.model is None:
            return None
        recurra.torch.accelerate(job.model)
    with recurra.torch.enable() if way == "enable" else contextlib.nullcontext():
        start = clock()
        job.train()
        return clock() - start, flat(job)


def difference(ours, stock, early):
    """Norms, since Adam magnifies the rounding of single gradients that are near zero."""
    return float((ours - stock).norm() / (stock - early).norm())


def row(make, ways, rounds, clock):
    early = {way: result for way in ways if (result := run(make, way, clock, brief=True))}
    runs = [{way: run(make, way, clock) for way in early} for _ in range(rounds)]
    seconds = {way: statistics.median(each[way][0] for each in runs) for way in early}
    worst = max(
        difference(weights, each["stock"][1], early["stock"][1])
        for each in runs
        for _, weights in each.values()
    )
    if not worst < MOST_DIFFERENCE:
        raise SystemExit(f"{make.__name__}: the weights differ from stock's by {worst:.2g}")
    gains = [f"{seconds['stock'] / seconds[w]:.1f}x" if w in seconds else "-" for w in WAYS[1:]]
    return make.__doc__, f"{seconds['stock']:.2f}", *gains, f"{worst:.0e}"


def main():
    named = {job.__name__: job for job in JOBS}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"any of {', '.join(named)}")
    parser.add_argument("--ways", nargs="+", choices=WAYS[1:], default=WAYS[1:])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="steadier on a busy machine")
    arguments = parser.parse_args()
    if unknown := set(arguments.jobs) - set(named):
        parser.error(f"no such job: {', '.join(sorted(unknown))}")
    torch.set_num_threads(arguments.threads)
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    warnings.simplefilter("ignore", UserWarning)
    warnings.simplefilter("ignore", FutureWarning)
    warnings.filterwarnings("ignore", "ReduceLROnPlateau")  # DeepAR, with no validation data
    logging.disable(logging.INFO)
    print("| Job | Stock, s | `accelerate` | `enable()` | Difference |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ.update(KERAS_BACKEND="torch", KERAS_HOME=folder)
        for name in arguments.jobs or named:
            cells = row(named[name], ["stock", *arguments.ways], arguments.rounds, clock)
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
