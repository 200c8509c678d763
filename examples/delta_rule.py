"""Trains a character model whose state is a matrix for each head, on Python's own help topics.

The recurrence is the gated delta rule: each head is a memory from keys to values, which fades a
little at every step, and is corrected towards the newest pair.
"""

import argparse
import time

import torch
import torch.nn.functional as F
from char_model import prose
from torch import nn

import recurra.torch

WIDTH, HEADS, STEPS, BATCH = 128, 4, 64, 16
SIZE = WIDTH // HEADS
PROMPT = 'The "for" statement '


def delta_rule(memory, x):
    """One step. `memory` is [batch, heads, key, value]."""
    query, key, value, fade, rate = x
    memory = fade[..., None] * memory
    error = value - torch.einsum("bhk,bhkv->bhv", key, memory)
    memory = memory + key[..., None] * (rate * error)[..., None, :]
    return memory, torch.einsum("bhk,bhkv->bhv", query, memory)


class Model(nn.Module):
    def __init__(self, symbols):
        super().__init__()
        self.embed = nn.Embedding(symbols, WIDTH)
        self.project = nn.Linear(WIDTH, HEADS * (3 * SIZE + 2))
        self.head = nn.Sequential(
            nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, symbols)
        )

    def forward(self, codes, memory=None):
        """`codes` is [steps, batch]. Work that needs no state is done for all steps at once."""
        x = self.embed(codes)
        parts = self.project(x).unflatten(-1, (HEADS, -1)).split([SIZE, SIZE, SIZE, 1, 1], -1)
        query, key, value, fade, rate = parts
        xs = F.normalize(query, dim=-1), F.normalize(key, dim=-1), value
        if memory is None:
            memory = torch.zeros(codes.shape[1], HEADS, SIZE, SIZE)
        memory, read = recurra.torch.scan(delta_rule, memory, (*xs, fade.sigmoid(), rate.sigmoid()))
        return self.head(x + F.rms_norm(read, [SIZE]).flatten(-2)), memory


def train(model, codes, updates):
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, updates)
    start = time.perf_counter()
    for update in range(1, updates + 1):
        starts = torch.randint(len(codes) - STEPS, (BATCH,))
        window = codes[torch.arange(STEPS + 1)[:, None] + starts]
        loss = F.cross_entropy(model(window[:-1])[0].flatten(0, 1), window[1:].flatten())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        decay.step()
        if update == 1 or update % max(1, updates // 8) == 0:
            print(f"update {update:4}  loss {loss.item():.2f}")
    print(f"{updates * STEPS * BATCH:,} characters in {time.perf_counter() - start:.1f} s\n")


@torch.no_grad()
def sample(model, alphabet, count):
    text, memory = PROMPT, None
    codes = torch.tensor([[alphabet.index(character)] for character in text])
    for _ in range(count):
        logits, memory = model(codes, memory)
        codes = torch.multinomial((logits[-1] / 0.6).softmax(-1), 1)
        text += alphabet[codes.item()]
    return text


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=600, help="steps of the optimiser")
    options = parser.parse_args()
    if options.updates < 1:
        parser.error("--updates must be at least 1")

    text = prose()
    alphabet = sorted(set(text))
    torch.manual_seed(0)
    model = Model(len(alphabet))
    train(model, torch.tensor([alphabet.index(character) for character in text]), options.updates)
    print(sample(model, alphabet, 400))


if __name__ == "__main__":
    main()
