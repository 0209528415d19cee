"""Defines a model with two layers, and whatever ending a test gives it."""

import mlx.core as mx
import mlx.nn as nn

VOCAB, SIZE = 50, 16
BATCH = mx.random.randint(0, VOCAB, (3, 9), key=mx.random.key(0))


class Model(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.embed, self.mix = nn.Embedding(VOCAB, SIZE), nn.Linear(SIZE, SIZE)
        self.head, self.gain = nn.Linear(SIZE, VOCAB), mx.array(1.0)
        self.padded, self.dropout = nn.Linear(SIZE, VOCAB + 6), nn.Dropout(0.5)
        self.finish = finish

    def __call__(self, tokens):
        return self.finish(self, 8 * mx.tanh(self.mix(self.embed(tokens))), tokens)
