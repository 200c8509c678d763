"""The beam search example, on the pretrained phoneme model."""

import importlib
from pathlib import Path

import numpy as np
import pytest

import oracles

pytestmark = pytest.mark.slow


@pytest.fixture
def examples(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module("beam_search"), importlib.import_module("phonemes")


def test_a_beam_of_one_is_the_greedy_search(examples):
    beam_search, phonemes = examples
    arrays = phonemes.checkpoint()
    found = [best for ((best, _),) in beam_search.search(arrays, phonemes.WORDS, beam=1)]
    assert found == [*map(phonemes.Pronouncer(arrays), phonemes.WORDS)]


def test_each_hypothesis_has_the_chance_that_the_equations_give_it(examples):
    beam_search, phonemes = examples
    arrays = phonemes.checkpoint()
    encoder, decoder = phonemes.nets(arrays)
    results = beam_search.search(arrays, beam_search.WORDS)
    assert [" ".join(said) for said, _ in results[0][:2]] == ["R IY1 D", "R EH1 D"]
    for word, hypotheses in zip(beam_search.WORDS, results, strict=True):
        spelling = arrays["enc_emb"][phonemes.letter_codes(word), None]
        state = oracles.run(encoder.spec, encoder.weights, spelling)[1]
        assert len({tuple(said) for said, _ in hypotheses}) == 4
        for said, score in hypotheses:
            codes = [phonemes.START, *map(phonemes.PHONEMES.index, said), phonemes.END]
            y = oracles.run(
                decoder.spec, decoder.weights, arrays["dec_emb"][codes[:-1], None], state
            )[0]
            odds = np.exp(y[:, 0] @ arrays["fc_w"].T + arrays["fc_b"])
            chances = odds[np.arange(len(odds)), codes[1:]] / odds.sum(1)
            assert score == pytest.approx(np.log(chances).sum(), abs=1e-4)


def test_it_prints_a_table(examples, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["beam_search.py", "network", "[b]", ""])
    examples[0].main()
    output = capsys.readouterr().out
    assert "N EH1 T W ER2 K" in output and "[b]" in output
