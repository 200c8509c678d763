"""Pretrained models on real input come about as close to float64 as PyTorch's float32 does."""

import copy
import re
import runpy
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch

import recurra
import speech

pytestmark = pytest.mark.slow


def assert_about_as_close(ours, single, double):
    """Rounding errors are random, so the mean error gets a factor of 2 and the worst one of 4."""
    ours, theirs = (np.abs(np.concatenate(r) - np.concatenate(double)) for r in (ours, single))
    print(f"worst {ours.max():.1e} against {theirs.max():.1e}", end="; ")
    print(f"mean {ours.mean():.1e} against {theirs.mean():.1e}")
    assert ours.mean() <= 2 * theirs.mean()
    assert ours.max() <= 4 * theirs.max()


@torch.no_grad()
def test_speaker_encoder(backend):
    weights = speech.encoder_weights()
    single = torch.nn.ModuleDict({"lstm": torch.nn.LSTM(40, 256, 3)})
    assert not single.load_state_dict(weights, strict=False).missing_keys
    double = copy.deepcopy(single).double()
    net = recurra.from_state_dict(weights, "lstm.", layout="batch_major", backend=backend)

    parts = [clip[:160] for clip in speech.clips()]  # the length that the encoder was trained on
    lengths = [len(part) for part in parts]
    x = np.stack([np.pad(part, [(0, 160 - len(part)), (0, 0)]) for part in parts])
    y, (h, _) = net(x, lengths=lengths)
    assert_about_as_close(
        [row[:length] for row, length in zip(y, lengths, strict=True)],
        [single.lstm(torch.tensor(part))[0].numpy() for part in parts],
        [double.lstm(torch.tensor(part).double())[0].numpy() for part in parts],
    )

    voices = speech.voices(weights, h)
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
