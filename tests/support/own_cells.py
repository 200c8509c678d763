"""Small cells with the features that no shipped cell has."""

import recurra
from recurra.math import sigmoid, tanh


@recurra.cell(inputs={"attention": 1})
def augru(p, x, h, attention):
    xr, xz, xn = p.linear("ih", x, gates=3).split(3)
    hr, hz, hn = p.linear("hh", h, gates=3).split(3)
    z = sigmoid(xz + hz) * attention
    return (1 - z) * h + z * tanh(xn + sigmoid(xr + hr) * hn)


@recurra.cell(states=(recurra.State("h", initial=0.5), recurra.State("level", width=1)))
def readout(p, x, h, level):
    """Its output is no state, and has a width of its own."""
    h = tanh(p.linear("ih", x) + p.linear("hh", h) * level)
    return p.linear("out", h, width=2), h, 0.5 * level + h.mean()


@recurra.cell()
def running_sum(p, x, h):
    """Linear and without weights, so that its masks can be read off its output."""
    return h + x
