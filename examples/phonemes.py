"""Spelling to phonemes with a pretrained model, and without PyTorch.

    python examples/phonemes.py [WORD ...]

The model is g2p-en, by Kyubyong Park and Jongseok Kim (Apache-2.0): a GRU reads the letters, and
another writes ARPAbet phonemes one at a time. The first run downloads it (3 MB) with pip.
"""

import hashlib
import io
import string
import subprocess
import sys
import timeit
import zipfile

import numpy as np
from platformdirs import user_cache_path
from rich.console import Console
from rich.table import Table

import recurra

WHEEL = "g2p_en-2.1.0-py3-none-any.whl"
SHA256 = "2a7aabf1fc7f270fcc3349881407988c9245173c2413debbe5432f4a4f31319f"

VOWELS = "AA AE AH AO AW AY EH ER EY IH IY OW OY UH UW"
OTHERS = "B CH D DH F G HH JH K L M N NG P R S SH T TH UW V W Y Z ZH"
STRESSED = [vowel + stress for vowel in VOWELS.split() for stress in "012"]
PHONEMES = ["<pad>", "<unk>", "<s>", "</s>", *sorted(STRESSED + OTHERS.split())]
LETTERS = ["<pad>", "<unk>", "</s>", *string.ascii_lowercase]
START, END, LONGEST = PHONEMES.index("<s>"), PHONEMES.index("</s>"), 20
WORDS = ["recurrent", "network", "compiler", "knight", "photograph", "activationist", "blorptastic"]


def checkpoint():
    folder = user_cache_path("recurra-models")
    if not (wheel := folder / WHEEL).exists():
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
        subprocess.run([*pip, "--only-binary=:all:", "--dest", folder, "g2p-en==2.1.0"], check=True)
    if hashlib.sha256(wheel.read_bytes()).hexdigest() != SHA256:
        sys.exit(f"{wheel} is damaged: delete it and run this again")
    with zipfile.ZipFile(wheel) as archive:
        return dict(np.load(io.BytesIO(archive.read("g2p_en/checkpoint20.npz"))))


def nets(arrays, **options):
    """The encoder and the decoder."""
    named = {k.replace("_w_", ".weight_").replace("_b_", ".bias_"): a for k, a in arrays.items()}
    return [recurra.from_state_dict(named, part, **options) for part in ("enc.", "dec.")]


def letter_codes(word):
    letters = [*word.lower(), "</s>"]
    return [LETTERS.index(letter if letter in LETTERS else "<unk>") for letter in letters]


class Pronouncer:
    def __init__(self, arrays, backend="auto", **options):
        self.encoder, decoder = nets(arrays, backend=backend, **options)
        self.arrays, self.decoder = arrays, decoder.stream()

    def __call__(self, word):
        arrays = self.arrays
        _, self.decoder.state = self.encoder(arrays["enc_emb"][letter_codes(word), None])
        phonemes, code = [], START
        while len(phonemes) < LONGEST:
            h = self.decoder.step(arrays["dec_emb"][code : code + 1])[0]
            code = (arrays["fc_w"] @ h + arrays["fc_b"]).argmax()
            if code == END:
                break
            phonemes.append(PHONEMES[code])
        return phonemes


def seconds(pronounce, word):
    return min(timeit.repeat(lambda: pronounce(word), number=1, repeat=30))


def main():
    arrays = checkpoint()
    compiled, interpreted = Pronouncer(arrays), Pronouncer(arrays, "reference")
    table = Table("word", "phonemes", "compiled", "NumPy back end")
    for word in sys.argv[1:] or WORDS:
        times = [f"{seconds(model, word) * 1e3:.2f} ms" for model in (compiled, interpreted)]
        table.add_row(word, " ".join(compiled(word)), *times)
    Console(markup=False).print(table)


if __name__ == "__main__":
    main()
