"""Trains a character model on Python's own help topics, then streams a sample from it."""

import argparse
import time
from pydoc_data.topics import topics

import numpy as np
import torch
from rich.console import Console
from rich.progress import Progress, TextColumn
from torch import nn

import recurra
import recurra.torch

EMBEDDING, HIDDEN, STEPS, BATCH = 32, 192, 64, 32
PROMPT = 'The "for" statement '
TEMPERATURE = 0.6


class CharModel(nn.Module):
    """Ordinary PyTorch: `accelerate` is the only line of the training that knows of Recurra."""

    def __init__(self, symbols):
        super().__init__()
        self.embed = nn.Embedding(symbols, EMBEDDING)
        self.gru = nn.GRU(EMBEDDING, HIDDEN)
        self.head = nn.Linear(HIDDEN, symbols)

    def forward(self, codes):
        return self.head(self.gru(self.embed(codes))[0])


def prose():
    """The paragraphs that are sentences. Tables, rules and code would swamp a sample."""
    paragraphs = "\n\n".join(topics.values()).split("\n\n")
    lines = (" ".join(paragraph.split()) for paragraph in paragraphs)
    return "\n".join(line for line in lines if line[:1].isupper() and line.endswith("."))


def train(model, codes, updates, console):
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, updates)
    losses, start = [], time.perf_counter()
    columns = *Progress.get_default_columns(), TextColumn("{task.fields[loss]}")
    with Progress(*columns, console=console) as progress:
        task = progress.add_task("training", total=updates, loss="")
        for update in range(1, updates + 1):
            starts = torch.randint(len(codes) - STEPS, (BATCH,))
            window = codes[torch.arange(STEPS + 1)[:, None] + starts]
            logits = model(window[:-1])
            loss = nn.functional.cross_entropy(logits.flatten(0, 1), window[1:].flatten())
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            decay.step()
            losses.append(loss.item())
            recent = f"loss {np.mean(losses[-20:]):.2f}"
            progress.update(task, advance=1, loss=recent)
            if update == 1 or update % max(1, updates // 8) == 0:
                console.print(f"update {update:4}  {recent}")
    seconds = time.perf_counter() - start
    console.print(f"{updates * STEPS * BATCH:,} characters in {seconds:.1f} s\n")


def sample(model, alphabet, count):
    """Yields characters one by one. From here on, only NumPy and Recurra are at work."""
    stream = recurra.from_torch(model.gru).stream()
    embedding, weight, bias = (
        parameter.detach().numpy()
        for parameter in (model.embed.weight, model.head.weight, model.head.bias)
    )
    for character in PROMPT:
        output = stream.step(embedding[alphabet.index(character)])
    random = np.random.default_rng(0)
    for _ in range(count):
        scores = (weight @ output + bias) / TEMPERATURE
        code = np.argmax(scores + random.gumbel(size=len(alphabet)))  # a draw from the softmax
        yield alphabet[code]
        output = stream.step(embedding[code])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=480, help="steps of the optimiser")
    parser.add_argument("--characters", type=int, default=600, help="length of the sample")
    options = parser.parse_args()
    if options.updates < 1:
        parser.error("--updates must be at least 1")

    text = prose()
    alphabet = sorted(set(text))
    index = {character: code for code, character in enumerate(alphabet)}
    codes = torch.tensor([index[character] for character in text])
    console = Console(highlight=False)
    console.print(f"A GRU of {HIDDEN} units learns {len(text):,} characters of Python's help.")

    torch.manual_seed(0)
    model = recurra.torch.accelerate(CharModel(len(alphabet)))
    train(model, codes, options.updates, console)

    console.print(PROMPT, style="bold", end="")
    for character in sample(model, alphabet, options.characters):
        print(character, end="", flush=True)
    print()


if __name__ == "__main__":
    main()
