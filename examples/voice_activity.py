"""When someone speaks in a WAV file, by a published ONNX model that is compiled whole.

    python examples/voice_activity.py speech.wav [--export FOLDER]

The file must be 16-bit mono at 16 kHz, as the clips in Debian's pocketsphinx-testdata are. The
model is Silero VAD, by the Silero team (MIT). The first run downloads it with pip.

With --export, the model is also written as a C library, for voice_activity.c:

    cc -O2 examples/voice_activity.c FOLDER/vad.o -IFOLDER -o voice_activity
    ./voice_activity speech.wav
"""

import argparse
import hashlib
import subprocess
import sys
import wave
import zipfile
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

import recurra.onnx

WHEEL = "silero_vad-6.2.3-py3-none-any.whl"
SHA256 = "7b7f5436cfcb02fae583a05b512ea96467fd449fe54cb49a5e4f06c51a1e43b8"
RATE, FRAME, CONTEXT = 16000, 512, 64  # a frame comes with the last samples of the one before
# Speech starts at a chance of STARTS, and ends with PAUSE frames that are below ENDS.
STARTS, ENDS, PAUSE = 0.5, 0.35, 4
EXPORT = "--shape input=1,576 --shape state=2,1,128 --value sr=16000 --state stateN=state"


def model_file():
    folder = user_cache_path("recurra-models")
    if not (folder / WHEEL).exists():
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", folder]
        subprocess.run([*pip, "--only-binary=:all:", "silero-vad==6.2.3"], check=True)
    if hashlib.sha256((folder / WHEEL).read_bytes()).hexdigest() != SHA256:
        sys.exit(f"{folder / WHEEL} is damaged: delete it and run this again")
    with zipfile.ZipFile(folder / WHEEL) as archive:
        return Path(archive.extract("silero_vad/data/silero_vad.onnx", folder))


def frames(path):
    """`[frames, 1, CONTEXT + FRAME]`. Samples that fill no last frame are left out."""
    try:
        with wave.open(str(path)) as clip:
            if (clip.getnchannels(), clip.getsampwidth(), clip.getframerate()) != (1, 2, RATE):
                sys.exit(f"{path} is not 16-bit mono at {RATE} Hz")
            data = clip.readframes(clip.getnframes())
    except (OSError, EOFError, wave.Error) as error:
        sys.exit(f"cannot read {path}: {error}")
    samples = np.pad(np.frombuffer(data, "<i2", len(data) // 2) / np.float32(32768), (CONTEXT, 0))
    starts = range(0, len(samples) - CONTEXT - FRAME + 1, FRAME)
    return [samples[None, start : start + CONTEXT + FRAME] for start in starts]


def chances(session, windows):
    """The chance of speech in each frame."""
    stream = session.stream({"stateN": "state"})
    feed = {"sr": np.array(RATE), "state": np.zeros((2, 1, 128), np.float32)}
    for window in windows:
        (chance,) = stream.run(feed | {"input": window})
        feed.pop("state", None)  # from here on, the stream keeps it
        yield chance.item()


def spans(chances):
    """The first frame of each stretch of speech, and the frame after its last."""
    start, end = None, 0
    for k, chance in enumerate(chances):
        if chance >= (STARTS if start is None else ENDS):
            start, end = k if start is None else start, k + 1
        elif start is not None and k + 1 - end >= PAUSE:
            yield start, end
            start = None
    if start is not None:
        yield start, end


def export(folder, *options):
    command = [sys.executable, "-m", "recurra.cli", "export", model_file(), "-o", folder]
    subprocess.run([*command, "--whole", "--name", "vad", *EXPORT.split(), *options], check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("wav")
    parser.add_argument("--export", metavar="FOLDER")
    arguments = parser.parse_args()
    windows, session = frames(arguments.wav), recurra.onnx.InferenceSession(model_file())
    for start, end in spans(chances(session, windows)):
        print(f"{start * FRAME / RATE:.3f} {end * FRAME / RATE:.3f}")
    if arguments.export:
        export(arguments.export)


if __name__ == "__main__":
    main()
