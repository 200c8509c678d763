"""Training problems with random data, and their check against finite differences."""

from dataclasses import dataclass, replace

import numpy as np

import recurra
import recurra.train

BACKENDS = ("reference", "cpu")
STEP = 1e-6


@dataclass(frozen=True)
class Problem:
    """A call, and the gradients that come back to it. The loss is `y . dy + state . dstate`."""

    spec: recurra.Spec
    arrays: dict  # all that has a gradient: "x", "state:0", "input:a", and each weight by name
    dy: np.ndarray
    dstate: tuple
    lengths: object = None
    reset: object = None

    @property
    def weights(self):
        return {name: self.arrays[name] for name in self.spec.parameters}

    @property
    def state(self):
        return tuple(a for name, a in self.arrays.items() if name.startswith("state:")) or None

    @property
    def inputs(self):
        return {name: self.arrays[f"input:{name}"] for name in self.spec.cell.inputs} or None

    def changed(self, arrays):
        return replace(self, arrays=self.arrays | arrays)

    def forward(self, backend, **options):
        given = {"lengths": self.lengths, "reset": self.reset, "inputs": self.inputs, "seed": 7}
        x, options = self.arrays["x"], given | options
        return recurra.train.forward(
            self.spec, self.weights, x, self.state, backend=backend, **options
        )

    def loss(self, backend):
        y, state, _ = self.forward(backend)
        pairs = zip((y, *state), (self.dy, *self.dstate), strict=True)
        return sum(np.vdot(value, gradient) for value, gradient in pairs)

    def gradients(self, backend, **options):
        return self.backward(self.forward(backend, **options)[2])

    def backward(self, tape):
        """Every gradient that the tape gives, under the names of `arrays`."""
        dx, dstate, dinputs = tape.backward_data(self.dy, self.dstate)
        found = {} if dx is None else {"x": dx}
        found |= {f"state:{k}": array for k, array in enumerate(dstate or ())}
        found |= {f"input:{name}": array for name, array in (dinputs or {}).items()}
        return found | tape.backward_weights()


def random_problem(spec, steps=5, batch=3, *, seed=0, lengths=None, resets=False, state=True):
    random = np.random.default_rng(seed)

    def draw(*shape):
        return random.standard_normal(shape).astype(spec.dtype)

    leading = (batch, steps) if spec.layout == "batch_major" else (steps, batch)
    if spec.layout == "packed":
        lengths = [steps] * batch if lengths is None else sorted(lengths, reverse=True)
        leading = (sum(lengths),)
    arrays = {"x": draw(*leading, spec.input_size)}
    for name, weight in recurra.train.initial_weights(spec, random).items():
        arrays[name] = weight + draw(*weight.shape) * 0.3 * spec.hidden_size**-0.5
    for name, width in spec.cell.inputs.items():
        arrays[f"input:{name}"] = draw(*leading, width)
    rows = spec.num_layers * spec.directions, batch
    for k, width in enumerate(spec.state_sizes if state else ()):
        # Positive, as sLSTM divides by one of its states.
        arrays[f"state:{k}"] = random.uniform(0.2, 1, (*rows, width)).astype(spec.dtype)
    dstate = tuple(draw(*rows, width) for width in spec.state_sizes)
    reset = random.random(leading) < 0.3 if resets else None
    if keep := spec.output_len:
        leading = {
            "time_major": (min(steps, keep), batch),
            "batch_major": (batch, min(steps, keep)),
            "packed": (sum(min(length, keep) for length in ([] if lengths is None else lengths)),),
        }[spec.layout]
    return Problem(spec, arrays, draw(*leading, spec.output_size), dstate, lengths, reset)


def assert_matches_finite_differences(problem, backend, **options):
    """Compares the slope along a random direction, for each array in turn."""
    gradients, random = problem.gradients(backend, **options), np.random.default_rng(1)
    for name, array in problem.arrays.items():
        direction = random.standard_normal(array.shape)
        ahead, behind = (
            problem.changed({name: array + step * direction}).loss(backend)
            for step in (STEP, -STEP)
        )
        slope = (ahead - behind) / (2 * STEP)
        derived = np.vdot(gradients[name], direction)
        np.testing.assert_allclose(derived, slope, rtol=1e-6, atol=1e-7, err_msg=name)


def assert_all_close(found, expected, tolerance=1e-11):
    """Each array agrees to within `tolerance` of its own largest element, or of 1."""
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        assert np.isfinite(array).all(), name
        assert found[name].shape == array.shape, name
        limit = tolerance * np.abs(array).max(initial=1)
        np.testing.assert_allclose(found[name], array, rtol=0, atol=limit, err_msg=name)
