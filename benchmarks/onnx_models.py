"""Whole ONNX models in a stock session and in Recurra's, timed in turns.

    python benchmarks/onnx_models.py [--threads 1 2] [--weight-dtype int8] [--only Silero]

Exits with 1 if a model misses its target. The first run downloads the models (100 MB).
"""

import argparse
import statistics
import sys
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np
import onnxruntime

from recurra.base.timing import median_seconds
from recurra.cli.benchmark.report import duration
from recurra.onnx import InferenceSession

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
import onnx_real
import whole_models

COMPILED_WHOLE, MOSTLY_RECURRENT, NO_SLOWER = 1.5, 1.2, 0.95  # the last allows for noise
EXTRA_START = 0.1  # seconds
LONGER_STARTS = {"GTCRN, a frame": 0.35}  # it has 14 recurrent nodes


def cases():
    """(name, model, input, the least speed-up)"""

    def speaker(batch):
        frames = np.random.default_rng(0).random((batch, 160, 40), np.float32) / 10
        return f"speaker, {batch} x 160 frames", onnx_real.speaker_encoder, {"x": frames}

    def looped():
        return whole_models.keras_loop(steps=100, batch=1, hidden=64)

    def phonemes(batch):
        codes = onnx_real.spelled("recurrent").repeat(batch, 0)
        return f"phonemes, {batch} x 10 letters", onnx_real.phoneme_encoder, {"x": codes}

    for case in speaker(1), phonemes(1):
        yield *case, MOSTLY_RECURRENT
    for case in speaker(10), phonemes(32):  # stock is near the processor's peak rate here
        yield *case, NO_SLOWER
    for name, (model, inputs, _) in onnx_real.STREAMING.items():
        yield f"{name}, a frame", model, onnx_real.noise(inputs), COMPILED_WHOLE
    yield "a Loop of 100 steps", lambda: looped()[0], looped()[1], COMPILED_WHOLE
    image = {"input1": onnx_real.drawn("recurrent")}
    yield "ddddocr, a word", onnx_real.ddddocr, image, NO_SLOWER
    yield "ddddocr int8, a word", lambda: onnx_real.ddddocr("common_old"), image, NO_SLOWER


def race(path, feed, threads, arguments):
    """The seconds that the stock session and ours take to start, for a first run, and to run."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    makers = (
        lambda: onnxruntime.InferenceSession(path, options),
        lambda: InferenceSession(path, options, weight_dtype=arguments.weight_dtype),
    )
    sessions, starts = [None, None], [np.inf, np.inf]
    for k in (0, 1) * 3:
        sessions[k], start = None, time.perf_counter()
        sessions[k] = makers[k]()
        starts[k] = min(starts[k], time.perf_counter() - start)
    runs = [lambda session=session: session.run(None, feed) for session in sessions]
    firsts = [timeit.timeit(run, number=1) for run in runs]
    rest = 0.06 * (threads > 1)  # for the other session's workers to stop spinning
    rounds = [[median_seconds(run, 0.06, rest) for run in runs] for _ in range(arguments.rounds)]
    return starts, firsts, rounds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--weight-dtype")
    parser.add_argument("--only", default="", help="a part of the names of the cases to run")
    parser.add_argument("--rounds", type=int, default=7)
    arguments, missed = parser.parse_args(), 0
    print(
        f"{'':28}{'threads':>8}{'stock':>11}{'Recurra':>11}{'ratio':>7}{'start-up':>11}{'first':>11}"
    )
    for name, model, feed, target in cases():
        for threads in arguments.threads if arguments.only in name else ():
            with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
                Path(file.name).write_bytes(model())
                starts, firsts, rounds = race(file.name, feed, threads, arguments)
            stock, ours = (
                duration(statistics.median(times)) for times in zip(*rounds, strict=True)
            )
            ratio, extra = statistics.median(a / b for a, b in rounds), starts[1] - starts[0]
            missed += (miss := ratio < target or extra > LONGER_STARTS.get(name, EXTRA_START))
            figures = f"{threads:8}{stock:>11}{ours:>11}{ratio:7.2f}{extra * 1e3:+8.0f} ms"
            figures += f"{(firsts[1] - firsts[0]) * 1e3:+8.0f} ms"
            print(f"{name:28}{figures}{'  MISSED' * miss}")
    sys.exit(missed > 0)


if __name__ == "__main__":
    main()
