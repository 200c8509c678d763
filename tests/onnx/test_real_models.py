"""Published models give what they give in a stock session."""

import numpy as np
import pytest

import onnx_real
from onnx_graphs import assert_agree, ours, stock
from recurra.loading.onnx import quantized

pytestmark = pytest.mark.slow
WORDS = ["ok", "rnn42", "network", "the quick brown fox"]


@pytest.mark.parametrize("rate", [16000, 8000])
def test_silero_frame_by_frame(rate):
    """Each session carries its own state. A frame comes with the last eighth of the one before."""
    samples, frame = onnx_real.recording()[:: 16000 // rate], rate * 32 // 1000
    windows = np.lib.stride_tricks.sliding_window_view(samples, frame + frame // 8)[::frame]
    results = []
    for session in ours(onnx_real.silero(), threads=2), stock(onnx_real.silero()):
        state, chances = np.zeros((2, 1, 128), np.float32), []
        for window in windows:
            feed = {"input": window[None].copy(), "state": state, "sr": np.array(rate)}
            chance, state = session.run(None, feed)
            chances.append(chance.item())
        results.append([np.array(chances), state])
    assert min(chances) < 0.2 and max(chances) > 0.9
    assert_agree(*results, 2e-5)


def test_ddddocr_at_several_widths():
    sessions = ours(onnx_real.ddddocr(), threads=2), stock(onnx_real.ddddocr())
    for word in WORDS:
        (got,), (expected,) = (s.run(None, {"input1": onnx_real.drawn(word)}) for s in sessions)
        assert np.count_nonzero(expected.argmax(-1)) >= 2  # 0 is the blank
        assert np.abs(got - expected).max() < 1e-5 * np.abs(expected).max()


def test_quantized_ddddocr_reads_the_same(monkeypatch):
    monkeypatch.setattr(quantized, "obstacle", lambda *_: None)
    sessions = ours(model := onnx_real.ddddocr("common_old")), stock(model)
    for word in WORDS:
        (got,), (expected,) = (s.run(None, {"input1": onnx_real.drawn(word)}) for s in sessions)
        assert got.argmax(-1).tolist() == expected.argmax(-1).tolist()


def test_speaker_encoder():
    import speech

    model, clips = onnx_real.speaker_encoder(), speech.clips()
    stock_session = stock(model)
    for weight_dtype, cosine in (None, 0.999999), ("float16", 0.999), ("int8", 0.99):
        session = ours(model, 2, weight_dtype)
        for clip in clips:
            (got,), (expected,) = (
                s.run(None, {"x": clip[None, :160]}) for s in (session, stock_session)
            )
            assert got[0] @ expected[0] > cosine


def test_phoneme_encoder():
    sessions = ours(onnx_real.phoneme_encoder()), stock(onnx_real.phoneme_encoder())
    for word in "a", "knight", "activationist":
        assert_agree(*(session.run(None, {"x": onnx_real.spelled(word)}) for session in sessions))
