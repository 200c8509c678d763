"""A user's own cells, and how each kind of stored NumPy object is put to use.

The pickles in tests/compatibility name this module and its members, so none may move.
"""

import dataclasses

import numpy as np

import recurra
from recurra.math import sigmoid, tanh

X = np.sin(np.arange(24.0)).reshape(4, 2, 3)
LENGTHS = [4, 2]


@recurra.cell(states=(recurra.State("h", initial=0.5), recurra.State("level", width=1)))
def metered(p, x, h, level):
    h = tanh(p.linear("ih", x) + p.linear("hh", h) * sigmoid(level))
    return h, 0.5 * level + h.mean()


def plain_step(p, x, h):
    return tanh(p.linear("ih", x) + p.vector("decay") * h)


@dataclasses.dataclass(frozen=True)
class Leaky(recurra.Cell):
    leak: float

    def step(self, p, x, h):
        return self.leak * h + (1 - self.leak) * plain_step(p, x, h)


def weights_for(spec):
    return {
        name: (0.5 * np.cos(k + np.arange(np.prod(shape))))
        .reshape(shape)
        .astype(spec.compute_dtype)
        for k, (name, shape, _) in enumerate(spec.parameters.values())
    }


def onnx_weights():
    return {"W": np.cos(np.arange(18.0)).reshape(1, 6, 3), "R": np.sin(np.ones((1, 6, 2)))}


def results(thing):
    """What a program would get from the object: a list of float64 arrays, or else its text."""
    match thing:
        case recurra.Cell():
            return results(recurra.Spec(thing, 3, 4))
        case recurra.Spec():
            return results(recurra.Net(thing, weights_for(thing), backend="reference"))
        case recurra.Net():
            x = X.astype(thing.spec.dtype)
            inputs = {name: x[..., :width] for name, width in thing.spec.cell.inputs.items()}
            y, state = thing(x, lengths=LENGTHS, inputs=inputs or None)
            arrays = [y, *state]
        case recurra.Stream():
            arrays = [*thing.state, thing.step(X.astype(np.float32))]
        case recurra.SeqData():
            arrays = [thing.data, thing.lengths, thing.fill]
        case recurra.ops.Operator():
            return repr((thing, thing.parameters, thing.node().inputs))
        case recurra.ops.Node():
            return repr((thing, thing.inputs, thing.outputs))
        case recurra.ops.Prepared():
            arrays = thing.run({"X": X}).values()
        case _:
            return repr(thing)
    return [np.asarray(array, np.float64) for array in arrays]
