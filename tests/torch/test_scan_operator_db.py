"""PyTorch's own samples of its operators, each as a step: `scan` agrees, or says that it cannot."""

import itertools
from functools import partial

import pytest
import torch

from recurra import CannotRun
from recurra.torch.scanning.call import _known
from scan_oracle import check, loop, mapped, results_and_gradients, tensors_of

pytestmark = pytest.mark.slow
SAMPLES = 4  # of each operator and dtype
# Their results depend on uninitialised memory, or on the order of ties and of repeated indices.
UNDETERMINED = ("empty", "new_empty", "as_strided", "resize", "argsort", "msort", "topk")
UNDETERMINED += ("nn.functional.max_unpool", "linalg.eig", "jiterator")


def disagreements(info, dtype):
    """How many samples compiled, and the errors of those that came out wrong."""
    compiled, errors = 0, []
    differentiable = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
    differentiable &= dtype.is_floating_point or dtype.is_complex
    samples = list(itertools.islice(info.sample_inputs("cpu", dtype, differentiable), 200))
    for sample in samples[:: len(samples) // SAMPLES + 1]:
        arguments = sample.input, sample.args, sample.kwargs
        given = tensors_of(arguments)
        if not given or not all(t.layout is torch.strided and 0 < t.numel() < 9999 for t in given):
            continue

        def step(carry, x, arguments=arguments):
            own = iter(x)
            first, args, kwargs = mapped(
                lambda a: next(own) if torch.is_tensor(a) else a, arguments
            )
            return carry, tensors_of(info.op(first, *args, **kwargs))

        xs = [torch.stack([t.detach()] * 2).requires_grad_(t.requires_grad) for t in given]
        try:
            results_and_gradients(
                partial(loop, step, torch.zeros(()), xs), [x for x in xs if x.requires_grad]
            )
        except RuntimeError:
            continue  # PyTorch itself has no such gradient
        try:
            _known.cache_clear()  # samples that differ only in their side effects share a step
            check(step, torch.zeros(()), xs, tolerance=1e-7)
            compiled += 1
        except CannotRun:
            pass
        except Exception as error:
            errors.append(f"{info.name} {dtype} {sample.summary()}: {error!r}"[:500])
    return compiled, errors


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("dtype", "least"),
    [(torch.float64, 430), (torch.int64, 230), (torch.bool, 230), (torch.cdouble, 140)],
)
def test_no_operator_is_wrong(dtype, least, float64, scan_on_numpy):
    # Importing PyTorch's test kit forbids changes to the back ends' flags from then on.
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db

    infos = [
        i for i in op_db if i.supports_dtype(dtype, "cpu") and not i.name.startswith(UNDETERMINED)
    ]
    found = [disagreements(info, dtype) for info in infos]
    assert not [error for _, errors in found for error in errors[:1]]
    assert sum(bool(count) for count, _ in found) >= least
