"""`recurra export --whole`: the C function agrees with ONNX Runtime, on every target."""

import io
import json
import runpy
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import onnx_real
import toolchains
from onnx_graphs import stock
from recurra.cli import app
from recurra.export import library, targets
from whole_models import (
    STREAMING_STATES,
    Graph,
    assert_same,
    decoder_model,
    frame_by_frame,
    streaming_model,
)

DECODER_STATES = {"h_out": "h", "count_out": "count"}
EXAMPLES = Path(__file__).parents[2] / "examples"
LINUX = [toolchains.ARM64, toolchains.ARM, toolchains.RISCV]
OTHERS = ["wasm32", "cortex-m4", "cortex-m55", "x86_64-windows"]
EMULATED = [
    *(pytest.param(target, marks=pytest.mark.slow) for target in LINUX),
    *(pytest.param(target, marks=[pytest.mark.slow, pytest.mark.platforms]) for target in OTHERS),
]


def export(folder, model, *flags, states=None, target=None, status=0):
    (path := folder / "net.onnx").write_bytes(model)
    flags += tuple(f"--state={y}={x}" for y, x in (states or {}).items())
    flags += ("--target", target) if target else ()
    result = CliRunner().invoke(app, ["export", str(path), "--whole", "-o", str(folder), *flags])
    assert result.exit_code == status, result.output
    return result.output


def expected_of(model, first, frames, states):
    session = stock(model)
    zeros = {name: 0 * a if name in states.values() else a for name, a in first.items()}
    names = [output.name for output in session.get_outputs()]
    return frame_by_frame(lambda feed: session.run(None, zeros | feed), frames, states, names)


def run_in_c(folder, frames, like, target=None):
    """Each frame's status, and all frames' outputs. `like` has the types and shapes of one's."""
    arrays = [*frames[0].values(), *like]
    kinds = [
        {"float32": "float", "bool": "uint8_t"}.get(a.dtype.name, f"{a.dtype}_t") for a in arrays
    ]
    names, count = [f"a{k}" for k in range(len(arrays))], len(frames[0])
    macros = {
        "FRAMES": len(frames),
        "ARRAYS": "".join(f"static {kinds[k]} a{k}[{a.size}];" for k, a in enumerate(arrays)),
        "GET": ", ".join(f"get({name}, sizeof {name})" for name in names[:count]),
        "PUT": ", ".join(f"put({name}, sizeof {name})" for name in names[count:]),
        "ARGUMENTS": ", ".join(names),
    }
    flags = ["-std=c99", "-I.", *(f"-D{name}={text}" for name, text in macros.items())]
    system, code = toolchains.TOOLCHAINS[target].system, library.paths(folder, "net", target)[0]
    sources = toolchains.SOURCES / "frames.c", *system, code
    (folder / "input").write_bytes(
        b"".join(a.tobytes() for frame in frames for a in frame.values())
    )
    toolchains.execute(toolchains.build(folder, *sources, target=target, flags=flags), target)
    output, statuses, results = io.BytesIO((folder / "output").read_bytes()), [], []
    for _ in frames:
        statuses.append(int.from_bytes(output.read(4), "little"))
        results += (np.frombuffer(output.read(a.nbytes), a.dtype).reshape(a.shape) for a in like)
    return statuses, results


def check(folder, model, first, frames, states, *flags, target=None, tolerance=2e-5):
    export(folder, model, *flags, states=states, target=target)
    expected = expected_of(model, first, frames, states)
    statuses, got = run_in_c(folder, frames, expected[: len(expected) // len(frames)], target)
    assert not any(statuses)
    assert_same(got, expected, tolerance)


@pytest.mark.parametrize("target", [None, *EMULATED])
@pytest.mark.parametrize("weight_dtype", ["", "float16"])
def test_a_streaming_model(target, weight_dtype, tmp_path):
    model, feed = streaming_model(batch=2)
    frames = [{"x": feed["x"] * k} for k in (1, -2, 3, 1)]
    flags = ["--shape", "x=2,1,10", *["--weight-dtype", weight_dtype] * bool(weight_dtype)]
    tolerance = 1e-3 if weight_dtype else 2e-5
    check(
        tmp_path, model, feed, frames, STREAMING_STATES, *flags, target=target, tolerance=tolerance
    )


@pytest.mark.parametrize("target", [None, *EMULATED])
def test_integers_and_a_bad_index_that_leaves_the_state_alone(target, tmp_path):
    model, feed = decoder_model()
    frames = [{"token": np.array([token])} for token in (3, 11, -2, 2**32, 7, 0)]
    good = [frames[k] for k in (0, 2, 4, 5)]
    export(tmp_path, model, states=DECODER_STATES, target=target)
    expected = expected_of(model, feed, good, DECODER_STATES)
    statuses, got = run_in_c(tmp_path, frames, expected[:2], target)
    assert statuses == [0, 1, 0, 1, 0, 0]
    assert_same([*got[:2], *got[4:6], *got[8:]], expected)


@pytest.mark.slow
@pytest.mark.parametrize("target", targets.PLATFORMS)
def test_every_target_compiles_with_no_import(target, tmp_path):
    """The export itself refuses an object that imports anything."""
    export(tmp_path, decoder_model()[0], "--weight-dtype", "float16", target=target)
    export(tmp_path, streaming_model()[0], "--shape", "batch=1", target=target)
    assert all(path.stat().st_size for path in library.paths(tmp_path, "net", target))


@pytest.mark.slow
@pytest.mark.parametrize("target", [None, toolchains.ARM64, EMULATED[4]])
def test_gtcrn(target, tmp_path):
    load, inputs, states = onnx_real.STREAMING["GTCRN"]
    frames = [{"mix": onnx_real.noise(inputs, seed)["mix"]} for seed in range(6)]
    check(tmp_path, load(), onnx_real.noise(inputs), frames, states, target=target)


@pytest.mark.slow
@pytest.mark.platforms
def test_the_javascript_module(tmp_path):
    (model, feed), tokens = decoder_model(), [3, -2, 7, 0]
    export(tmp_path, model, states=DECODER_STATES, target="wasm32")
    (tmp_path / "main.mjs").write_text(f"""
        const stream = await (await import("./net.mjs")).load(), seen = [];
        for (const token of [5, "reset", ...{tokens}, 11]) {{
            if (token === "reset") {{ stream.reset(); seen.pop(); continue; }}
            stream.inputs.token[0] = BigInt(token);
            try {{ stream.step(); seen.push(Number(stream.outputs.next[0])); }}
            catch (error) {{ seen.push(error.name, stream.state.count[0]); }}
        }}
        console.log(JSON.stringify(seen));
    """)
    expected = expected_of(model, feed, [{"token": np.array([t])} for t in tokens], DECODER_STATES)
    got = json.loads(subprocess.check_output(["node", tmp_path / "main.mjs"]))
    assert got == [*(best.item() for best in expected[::2]), "RangeError", len(tokens)]


def test_the_example_of_a_model_with_no_state_and_awkward_names(tmp_path):
    g = Graph()
    y = g.Add(g.input("a */ b", 3), g.Mul(g.input("A-b", 3), g.input("gain", 1)))
    export(tmp_path, g.model(**{'int "y"\n': y}), "--value", "gain=2")
    program = toolchains.build(tmp_path, "net_example.c", "net.o")
    assert toolchains.execute(program).split() == [
        b"out_int_y:",
        b"1.125000",
        b"1.500000",
        b"1.875000",
    ]


def test_likely_states_are_suggested(tmp_path):
    text = export(tmp_path, streaming_model()[0], "--shape", "batch=1")
    assert "add --state cache_out=cache --state h_out=h --state c_out=c" in text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "give --shape x=N,1,10. The outputs are 'y'"),
        ("--shape batch=1 --state h=h_out", "probably cache_out=cache, h_out=h, c_out=c"),
        ("--shape batch=1 --state h_out=h --state c_out=h", "cannot feed the output 'h_out'"),
        ("--shape batch=1 --state y=cache", "'y', float32 [1, 1, 10], to the input 'cache'"),
        ("--shape x=1,1,9", "'x' has the shape [batch, 1, 10], not [1, 1, 9]"),
        ("--shape batch=1 --weight-dtype int8", "must be one of"),
        ("--shape batch=1 --prefix lstm", "do not go with --whole"),
        ("--shape batch=1 --name 1x", "name must be an ASCII letter"),
    ],
)
def test_bad_flags(flags, message, tmp_path):
    assert message in export(tmp_path, streaming_model()[0], *flags.split(), status=1)
    assert [path.name for path in tmp_path.iterdir()] == ["net.onnx"]


def test_a_model_that_is_no_net_is_pointed_to_the_flag(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(decoder_model()[0])
    result = CliRunner().invoke(app, ["export", str(path), "-o", str(tmp_path)])
    assert result.exit_code and "add --whole" in result.output


def test_what_stands_in_the_way_is_named(tmp_path):
    g = Graph()
    x = g.Slice(g.input("x", 2, 2), g.input("start", array=np.array([0])), [2])
    model = g.model(g.Det(x))
    assert "its start is known only at run time; give --value start=" in export(
        tmp_path, model, status=1
    )
    assert "Det 'n1_0'" in export(tmp_path, model, "--value", "start=0", status=1)
    assert "not an ONNX model" in export(tmp_path, b"plain text", status=1)


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    """A WAV file of real speech with a pause, and the chances and times that ONNX Runtime gives."""
    path, clip = tmp_path_factory.mktemp("speech") / "speech.wav", onnx_real.recording()
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(
            (np.concatenate([clip, np.zeros(9000), clip]) * 32768).astype("<i2").tobytes()
        )
    example = runpy.run_path(str(EXAMPLES / "voice_activity.py"))
    frames = [{"input": window} for window in example["frames"](path)]
    _, inputs, states = onnx_real.STREAMING["Silero VAD"]
    chances = np.ravel(expected_of(onnx_real.silero(), onnx_real.noise(inputs), frames, states))
    times = np.array(list(example["spans"](chances))) * 0.032
    assert len(times) >= 2
    return path, example, chances, times


@pytest.mark.slow
def test_voice_activity_in_python(speech):
    path, _, _, times = speech
    text = subprocess.check_output([sys.executable, EXAMPLES / "voice_activity.py", path])
    np.testing.assert_allclose(np.loadtxt(io.BytesIO(text)), times)


@pytest.mark.slow
@pytest.mark.parametrize("target", [None, toolchains.ARM64, toolchains.ARM])
def test_voice_activity_in_c(speech, target, tmp_path):
    path, example, chances, times = speech
    example["export"](tmp_path, *(["--target", target] if target else []))
    sources = EXAMPLES / "voice_activity.c", "vad.o"
    program = toolchains.build(tmp_path, *sources, target=target, flags=["-std=c99", "-I."])
    command = [*toolchains.TOOLCHAINS[target].runner, program, path]
    for flags, expected in ([], times), (["--chances"], chances):
        got = np.loadtxt(io.BytesIO(subprocess.check_output([*command, *flags])))
        np.testing.assert_allclose(got, expected, 0, 2e-5)
