"""What quantized weights cost pretrained models on real input."""

import io
import re
import runpy
import subprocess
import tarfile
from pathlib import Path

import numpy as np
import pytest

import downloads
import recurra
import speech

pytestmark = pytest.mark.slow


def dictionary():
    """1,000 words spread over SCOWL's American list, by Kevin Atkinson, from Debian 12."""
    package = downloads.fetched(
        "wamerican_2020.12.07-2_all.deb",
        "c8f8e2b2ad0d37bfdd41f0e40f1e4c8e5f907467d768a1d3698b164e9617f0b4",
        ["apt-get", "download", "wamerican=2020.12.07-2"],
    )
    content = subprocess.check_output(["dpkg-deb", "--fsys-tarfile", package])
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        text = archive.extractfile("./usr/share/dict/american-english").read().decode()
    words = re.findall(r"^[a-z]+$", text, re.MULTILINE)
    return words[:: len(words) // 1000][:1000]


@pytest.mark.parametrize(
    ("weight_dtype", "least"), [("float16", 0.999), ("bfloat16", 0.99), ("int8", 0.99)]
)
def test_speaker_embeddings(weight_dtype, least):
    weights = speech.encoder_weights()
    parts = [clip[k : k + 160] for clip in speech.clips() for k in range(0, len(clip) - 80, 80)]
    x = np.stack([np.pad(part, [(0, 160 - len(part)), (0, 0)]) for part in parts], axis=1)

    def voices(**options):
        net = recurra.from_state_dict(weights, "lstm.", **options)
        return speech.voices(weights, net(x, lengths=list(map(len, parts)))[1][0])

    cosines = (voices() * voices(weight_dtype=weight_dtype)).sum(axis=1)
    print(f"{len(parts)} windows: least cosine {cosines.min():.6f}, mean {cosines.mean():.6f}")
    assert cosines.min() >= least


@pytest.mark.parametrize(
    ("weight_dtype", "least"), [("float16", 995), ("bfloat16", 970), ("int8", 970)]
)
def test_words_keep_their_phonemes(weight_dtype, least):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "phonemes.py"))
    arrays, model = example["checkpoint"](), example["Pronouncer"]
    exact, narrow = model(arrays), model(arrays, weight_dtype=weight_dtype)
    kept = sum(exact(word) == narrow(word) for word in dictionary())
    print(f"{kept} of 1,000 words keep their phonemes")
    assert kept >= least
