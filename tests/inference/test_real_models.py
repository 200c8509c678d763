"""Pretrained models on real input come about as close to float64 as PyTorch's float32 does."""

import copy
import io
import re
import runpy
import subprocess
import tarfile
import wave
import zipfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch

import downloads
import recurra

pytestmark = pytest.mark.slow


def assert_about_as_close(ours, single, double):
    """Rounding errors are random, so the mean error gets a factor of 2 and the worst one of 4."""
    ours, theirs = (np.abs(np.concatenate(r) - np.concatenate(double)) for r in (ours, single))
    print(f"worst {ours.max():.1e} against {theirs.max():.1e}", end="; ")
    print(f"mean {ours.mean():.1e} against {theirs.mean():.1e}")
    assert ours.mean() <= 2 * theirs.mean()
    assert ours.max() <= 4 * theirs.max()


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


@pytest.fixture(scope="module")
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


@torch.no_grad()
def test_speaker_encoder(clips, backend):
    with zipfile.ZipFile(downloads.speaker_encoder_wheel()) as archive:
        file = io.BytesIO(archive.read("resemblyzer/pretrained.pt"))
    weights = torch.load(file, map_location="cpu", weights_only=True)["model_state"]
    single = torch.nn.ModuleDict({"lstm": torch.nn.LSTM(40, 256, 3)})
    assert not single.load_state_dict(weights, strict=False).missing_keys
    double = copy.deepcopy(single).double()
    net = recurra.from_state_dict(weights, "lstm.", layout="batch_major", backend=backend)

    parts = [clip[:160] for clip in clips]  # the length that the encoder was trained on
    lengths = [len(part) for part in parts]
    x = np.stack([np.pad(part, [(0, 160 - len(part)), (0, 0)]) for part in parts])
    y, (h, _) = net(x, lengths=lengths)
    assert_about_as_close(
        [row[:length] for row, length in zip(y, lengths, strict=True)],
        [single.lstm(torch.tensor(part))[0].numpy() for part in parts],
        [double.lstm(torch.tensor(part).double())[0].numpy() for part in parts],
    )

    voices = np.maximum(
        h[-1] @ weights["linear.weight"].numpy().T + weights["linear.bias"].numpy(), 0
    )
    voices /= np.linalg.norm(voices, axis=1, keepdims=True)
    nearest = (voices @ voices.T - np.eye(10)).argmax(axis=1)
    assert (nearest // 5).tolist() == [0] * 5 + [1] * 5


@torch.no_grad()
def test_phoneme_model(backend):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "phonemes.py"))
    arrays, letters, phonemes = example["checkpoint"](), example["LETTERS"], example["PHONEMES"]
    pronounce = example["Pronouncer"](arrays, backend)
    assert " ".join(pronounce("network")) == "N EH1 T W ER2 K"

    def layer(part, dtype):
        module = torch.nn.GRU(256, 256).to(dtype)
        for name, parameter in module.named_parameters():
            parameter.copy_(torch.tensor(arrays[f"{part}_{name[0]}_{name.split('_')[1]}"]))
        return lambda x, h=None: module(torch.tensor(x, dtype=dtype), h)

    dtypes = torch.float32, torch.float64
    stock = {dtype: (layer("enc", dtype), layer("dec", dtype)) for dtype in dtypes}
    ours, theirs = [], {dtype: [] for dtype in dtypes}
    words = sorted(set(re.findall(r"\b[a-z]{3,12}\b", " ".join(topics.values()))))[::15]
    assert len(words) > 100
    for word in words:
        said = [phonemes.index(phoneme) for phoneme in pronounce(word)]
        spelling = arrays["enc_emb"][[*map(letters.index, [*word, "</s>"])]]
        fed = arrays["dec_emb"][[example["START"], *said]]
        _, pronounce.decoder.state = pronounce.encoder(spelling[:, None])
        ours.append(np.stack([pronounce.decoder.step(frame) for frame in fed]))
        for dtype, (encoder, decoder) in stock.items():
            theirs[dtype].append(decoder(fed, encoder(spelling)[1])[0].numpy())
        scores = theirs[torch.float64][-1] @ arrays["fc_w"].T + arrays["fc_b"]
        assert scores.argmax(axis=1).tolist() == [*said, example["END"]], word
    assert_about_as_close(ours, *theirs.values())
