"""Real speech as the speaker encoder takes it, and that encoder's weights."""

import io
import subprocess
import tarfile
import wave
import zipfile

import numpy as np
import torch

import downloads


def mel_frames(samples):
    """The encoder's input: 40 bands of power on Slaney's mel scale, 25 ms every 10, at -30 dBFS."""
    samples = np.pad(samples * 10**-1.5 / np.sqrt(np.mean(samples**2)), 200)
    windows = np.lib.stride_tricks.sliding_window_view(samples, 400)[::160] * np.hanning(401)[:-1]
    mels = np.linspace(0, 15 + 27 * np.log(8) / np.log(6.4), 42)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * 6.4 ** ((mels - 15) / 27))
    hertz = np.fft.rfftfreq(400, 1 / 16000)
    bands = [
        np.interp(hertz, edges[k : k + 3], [0, 2 / (edges[k + 2] - edges[k]), 0]) for k in range(40)
    ]
    return (np.abs(np.fft.rfft(windows)) ** 2 @ np.transpose(bands)).astype(np.float32)


def clips():
    """Five clips of one reader, then five of another speaker."""
    command = ["dpkg-deb", "--fsys-tarfile", downloads.speech_package()]
    with tarfile.open(fileobj=io.BytesIO(subprocess.check_output(command))) as archive:
        frames = []
        for name in sorted((n for n in archive.getnames() if n.endswith(".wav")), reverse=True):
            with wave.open(archive.extractfile(name)) as clip:
                samples = np.frombuffer(clip.readframes(clip.getnframes()), "<i2")
            frames.append(mel_frames(samples / 32768))
    assert len(frames) == 10
    return frames


def encoder_weights():
    with zipfile.ZipFile(downloads.speaker_encoder_wheel()) as archive:
        file = io.BytesIO(archive.read("resemblyzer/pretrained.pt"))
    return torch.load(file, map_location="cpu", weights_only=True)["model_state"]


def voices(weights, h):
    """The encoder's embeddings, from its final state."""
    result = h[-1] @ weights["linear.weight"].numpy().T + weights["linear.bias"].numpy()
    result = np.maximum(result, 0)
    return result / np.linalg.norm(result, axis=1, keepdims=True)
