"""Times WebAssembly exports in Node.js: `python benchmarks/webassembly.py`.

A figure is the time of a step, with one step in each call from JavaScript: the least of short
rounds. "Decaying" is the slowest stretch of the silence that follows, as the state sinks to zero.
"""

import json
import subprocess
import tempfile
from pathlib import Path

import recurra
from recurra.export import c_library

CASES = [(1, 16, None), (64, 64, None), (64, 64, "float16"), (64, 64, "bfloat16"), (64, 64, "int8")]
TIMER = """
import { inputSize, load, outputSize } from "./net.mjs";

const stream = await load(), options = { out: new Float32Array(outputSize) }, STEPS = 100;
const sound = Float32Array.from({ length: inputSize }, (_, k) => Math.cos(k));
function time(x) {
  const start = process.hrtime.bigint();
  for (let t = 0; t < STEPS; t++) stream.run(x, options);
  return Number(process.hrtime.bigint() - start) / STEPS / 1000;
}
const stretches = [sound, ...Array(30).fill(new Float32Array(inputSize))];
const rounds = Array.from({ length: 30 }, () => stretches.map(time));
const [usual, ...silent] = rounds[0].map((_, k) => Math.min(...rounds.map((round) => round[k])));
console.log(JSON.stringify([usual, Math.max(...silent)]));
"""


def main():
    print("LSTM input hidden  weights   step us  decaying us")
    for inputs, hidden, weight_dtype in CASES:
        spec = recurra.Spec(
            recurra.cells.LSTM(), inputs, hidden, bias="none", weight_dtype=weight_dtype
        )
        with tempfile.TemporaryDirectory() as folder:
            c_library(
                recurra.Net(spec, recurra.train.initial_weights(spec)), folder, target="wasm32"
            )
            (timer := Path(folder, "timer.mjs")).write_text(TIMER)
            usual, decaying = json.loads(subprocess.check_output(["node", timer]))
        print(
            f"{inputs:10} {hidden:6}  {weight_dtype or 'float32':8} {usual:8.2f} {decaying:12.2f}"
        )


if __name__ == "__main__":
    main()
