"""The likeliest pronunciations of several words at once, by beam search.

    python examples/beam_search.py [WORD ...]

It uses the model of phonemes.py. Words lie along the batch axis of a `SeqData`, and each word's
hypotheses along its beam axis. After every step, `reorder` gives each hypothesis that survives the
state of the one that it extends.
"""

import sys

import numpy as np
from phonemes import END, LONGEST, PHONEMES, START, checkpoint, letter_codes, nets
from rich.console import Console
from rich.table import Table

import recurra

WORDS = ["read", "tomato", "recurrent", "blorptastic"]
AXES = ("batch", "beam", "time", "vector")


def encoded(encoder, embedding, words):
    spellings = [letter_codes(word) for word in words]
    lengths = [len(codes) for codes in spellings]
    padded = np.array([codes + [0] * (max(lengths) - len(codes)) for codes in spellings])
    return encoder(recurra.SeqData(embedding[padded[:, None]], AXES, lengths=lengths))[1]


def search(arrays, words, beam=4):
    """For each word, `beam` pairs of phonemes and their log probability, best first."""
    encoder, decoder = nets(arrays)
    stream, word = decoder.stream(len(words)), np.arange(len(words))[:, None]
    stream.state = encoded(encoder, arrays["enc_emb"], words)
    codes, scores = np.full((len(words), 1, 1), START), np.zeros((len(words), 1))
    stay = np.where(np.arange(len(PHONEMES)) == END, 0, -np.inf)  # all that a finished one can do

    while codes.shape[2] <= LONGEST and (live := codes[..., -1] != END).any():
        # A finished hypothesis has length 0: it costs nothing, and keeps its state.
        x = recurra.SeqData(arrays["dec_emb"][codes[..., -1:]], AXES, lengths=live.astype(int))
        logits = stream.step(x).data[:, :, 0] @ arrays["fc_w"].T + arrays["fc_b"]
        chances = logits - np.logaddexp.reduce(logits, axis=2, keepdims=True)
        totals = scores[..., None] + np.where(live[..., None], chances, stay)
        best = np.argsort(-totals.reshape(len(words), -1), axis=1)[:, :beam]
        parent, code = np.divmod(best, len(PHONEMES))
        stream.reorder((word * codes.shape[1] + parent).ravel())  # the first step widens the beam
        codes, scores = np.dstack([codes[word, parent], code]), totals[word, parent, code]

    return [
        [
            ([PHONEMES[code] for code in row[1:] if code != END], score)
            for row, score in zip(*pair, strict=True)
        ]
        for pair in zip(codes, scores, strict=True)
    ]


def main():
    words, table = sys.argv[1:] or WORDS, Table("word", "phonemes", "chance")
    for word, hypotheses in zip(words, search(checkpoint(), words), strict=True):
        for rank, (phonemes, score) in enumerate(hypotheses):
            table.add_row("" if rank else word, " ".join(phonemes), f"{np.exp(score):.1%}")
        table.add_section()
    Console(markup=False).print(table)


if __name__ == "__main__":
    main()
