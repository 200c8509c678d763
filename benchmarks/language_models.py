"""What transformers' recurrent language models gain from `accelerate`, with random weights.

    python benchmarks/language_models.py [MODEL ...] [--tables TABLE ...] [--threads 1] [--rounds 3]
                                         [--dtype float32] [--layers N] [--cpu-time]

"models" times whole models at their published sizes, on one sequence: a prefill of 512 tokens,
decoding with the cache, and the forward and backward pass of the loss over 128 tokens. "memory" is
how far each of those raises the resident set above the weights, in a forked child, so it needs
Linux. "kernels" times the recurrences alone, against ONNX Runtime and a well-written PyTorch loop.
Contenders take turns, their results are compared, and a figure is the median.
"""

import argparse
import ctypes
import multiprocessing
import re
import statistics
import time
from pathlib import Path

import torch
from torch.nn.functional import normalize, silu, softplus

import recurra.torch
from recurra.torch import recurrences

PREFILL, DECODED, TRAINED = 512, 8, 128
TABLES = "models", "memory", "kernels"
MOST_ERROR = {torch.float32: 2e-3, torch.bfloat16: 0.2}
TIED = {"tie_word_embeddings": True}
MAMBA = {"hidden_size": 768, "num_hidden_layers": 24, "vocab_size": 50280} | TIED
GRANITE = {"hidden_size": 768, "num_hidden_layers": 32, "vocab_size": 100352} | TIED
QWEN = {"hidden_size": 1024, "num_hidden_layers": 24, "vocab_size": 248320} | TIED
# The start of its classes' names, its sizes, and which of its layers are attention.
MODELS = {
    "Mamba-130m": ("Mamba", MAMBA, ()),
    "Mamba2-130m": ("Mamba2", MAMBA | {"num_heads": 24, "n_groups": 1}, ()),
    "Granite-4.0-H-350m": (
        "GraniteMoeHybrid",
        GRANITE
        | {"num_attention_heads": 12, "num_key_value_heads": 4, "num_local_experts": 0}
        | {"shared_intermediate_size": 2048, "mamba_n_heads": 48, "mamba_d_state": 128},
        (10, 13, 17, 27),
    ),
    "Qwen3.5-0.8B": (
        "Qwen3_5Text",
        QWEN
        | {"num_attention_heads": 8, "num_key_value_heads": 2, "intermediate_size": 3584}
        | {"linear_num_value_heads": 16},
        range(3, 24, 4),
    ),
    "RWKV-4-169m": ("Rwkv", {"hidden_size": 768, "num_hidden_layers": 12}, ()),
}


def built(name, dtype, layers=None):
    import transformers

    transformers.logging.set_verbosity_error()
    kind, sizes, attention = MODELS[name]
    sizes = sizes | {"num_hidden_layers": layers or sizes["num_hidden_layers"]}
    if attention:
        types = "linear_attention", "full_attention"
        sizes["layer_types"] = [types[k in attention] for k in range(sizes["num_hidden_layers"])]
        if layers:  # a hybrid model needs one
            sizes["layer_types"][-1] = types[1]
    torch.manual_seed(0)
    configuration = getattr(transformers, f"{kind}Config")(**sizes)
    model = getattr(transformers, f"{kind.removesuffix('Text')}ForCausalLM")(configuration)
    return model.to(dtype).eval()


def tasks(model, clock, shortened=1):
    """Each gives its seconds, and a result to compare."""
    tokens = torch.randint(1000, (1, PREFILL), generator=torch.Generator().manual_seed(1))

    @torch.no_grad()
    def prefill():
        start = clock()
        logits = model(tokens[:, : PREFILL // shortened], use_cache=True, logits_to_keep=1).logits
        return clock() - start, logits.to(model.dtype)

    @torch.no_grad()
    def decode():
        output = model(tokens[:, :4], use_cache=True, logits_to_keep=1)
        (cache,), start = output.keys() - {"logits"}, clock()
        for t in range(4, 4 + max(DECODED // shortened, 1)):
            output = model(tokens[:, t : t + 1], use_cache=True, **{cache: output[cache]})
        return (clock() - start) / DECODED, output.logits.to(model.dtype)

    def train():
        start, x = clock(), tokens[:, : TRAINED // shortened]
        loss = model(x, labels=x, use_cache=False).loss
        gradients = torch.autograd.grad(loss, [*model.parameters()], materialize_grads=True)
        return clock() - start, gradients[0]

    return {"prefill": prefill, "decode": decode, "train": train}


def in_turns(contenders, rounds):
    """The median seconds of each. They are as `tasks` gives them, and the first is the oracle."""
    seconds = [[] for _ in contenders]
    for _ in range(rounds):
        expected = None
        for contender, own in zip(contenders, seconds, strict=True):
            taken, result = contender()
            own.append(taken)
            expected = result if expected is None else expected
            error = (result - expected).norm() / expected.norm()
            if not error <= MOST_ERROR[expected.dtype]:
                raise SystemExit(f"a contender's result is off by {error:.1e}")
    return [*map(statistics.median, seconds)]


def under(change, model, task):
    return lambda: (change(model), task())[1]


def warmed(model, clock):
    for change in recurra.torch.accelerate, recurra.torch.restore:
        for task in tasks(change(model), clock, shortened=32).values():
            task()
    return model


def model_row(model, rounds, clock):
    cells = [f"{sum(p.numel() for p in model.parameters()) / 1e6:.0f}M"]
    for task in tasks(model, clock).values():
        changes = recurra.torch.restore, recurra.torch.accelerate
        stock, ours = in_turns([under(change, model, task) for change in changes], rounds)
        cells += [f"{stock:.3g}", f"{stock / ours:.2f}x"]
    return cells


def memory_row(model):
    def resident(field):
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    def child(task, results):
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
        before = resident("VmRSS")
        task()
        results.put(resident("VmHWM") - before)

    cells, forking = [], multiprocessing.get_context("fork")
    for name in "prefill", "train":
        for change in recurra.torch.restore, recurra.torch.accelerate:
            task, results = tasks(change(model), time.perf_counter)[name], forking.SimpleQueue()
            (process := forking.Process(target=child, args=(task, results))).start()
            process.join()
            cells.append("failed" if process.exitcode else f"{results.get():,.0f}")
    return cells


def mamba_loop(x, dt, A, B, C, D, z):
    """Stock indexes one tensor of all steps, and so fills a gradient of that size at each step."""
    dt, h, ys = softplus(dt), 0, []
    for size, u, b, c in zip(*(t.unbind(1) for t in (dt, dt * x, B, C)), strict=True):
        h = torch.exp(size[..., None] * A) * h + u[..., None] * b[:, None]
        ys.append(h @ c[..., None])
    return (torch.stack(ys, 1)[..., 0] + D * x) * silu(z)


def attention_loop(q, k, v, g, beta=None):
    """Mamba-2's recurrence, or with `beta` the gated delta rule, for one row."""
    S, ys = v.new_zeros(v.shape[2], k.shape[3], v.shape[3]), []
    decays = g.exp().reshape(*v.shape[1:3], -1, 1).unbind()
    rates = [None] * len(decays) if beta is None else beta[0, ..., None, None].unbind()
    rows = (t.expand(*v.shape[:3], -1)[0, :, :, None].unbind() for t in (q, k, v))
    for query, key, value, decay, rate in zip(*rows, decays, rates, strict=True):
        S = S * decay
        S = torch.baddbmm(S, key.mT, value if rate is None else rate * (value - key @ S))
        ys.append(query @ S)
    return torch.stack(ys)[None, :, :, 0]


def linear_attention(q, k, v, g, beta=None):
    """The same as a call of ONNX Runtime's operator, on inputs that are ready in its layout."""
    import onnxruntime
    from onnx import TensorProto, helper

    given = {"q": q, "k": k, "v": v, "g": g} | ({} if beta is None else {"beta": beta})
    feed = {name: t.detach().flatten(2).contiguous().numpy() for name, t in given.items()}
    options = {"update_rule": "gated" if beta is None else "gated_delta", "scale": 1.0}
    options |= {"q_num_heads": q.shape[2], "kv_num_heads": v.shape[2], "domain": "com.microsoft"}
    names = ["q", "k", "v", "", *[*feed][3:]]
    node = helper.make_node("LinearAttention", names, ["y", "state"], **options)
    ports = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in part]
        for part in (feed, node.output)
    ]
    versions = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], "attention", *ports)
    model = helper.make_model(graph, opset_imports=versions, ir_version=10)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings)
    return lambda: torch.from_numpy(session.run(None, feed)[0]).view(v.shape)


def kernels(steps):
    """By name: the tensors, our function, the loop, and the operator's inputs if it can serve."""
    torch.manual_seed(0)

    def random(*shape):
        return torch.randn(1, steps, *shape)

    x, dt, z, B, C = (random(n) for n in (1536, 1536, 1536, 16, 16))
    yield (
        "Mamba, 1536 x 16",
        (x, dt, -torch.rand(1536, 16), B, C, torch.randn(1536), z),
        lambda *given: recurrences.selective_scan(*given[:-1], z=given[-1], dt_softplus=True)[0],
        mamba_loop,
        None,
    )

    def as_attention(x, dt, A, B, C):
        return C, B, dt[..., None] * x, dt * A

    yield (
        "Mamba-2, 24 x 64 x 128",
        (random(24, 64), random(24).sigmoid(), -torch.rand(24), random(1, 128), random(1, 128)),
        lambda *given: recurrences.mamba2(*given)[0],
        lambda *given: attention_loop(*as_attention(*given)),
        as_attention,
    )

    def scaled(q, *rest):
        return q / q.shape[-1] ** 0.5, *rest

    for name, gate in {"Gated delta rule": (16,), "KDA": (16, 128)}.items():
        q, k = (normalize(random(16, 128), dim=-1) for _ in "qk")
        yield (
            f"{name}, 16 x 128 x 128",
            (q, k, random(16, 128), -random(*gate).sigmoid() / 4, random(16).sigmoid()),
            lambda *given: recurrences.gated_delta_rule(*given)[0],
            lambda *given: attention_loop(*scaled(*given)),
            scaled,
        )


def kernel_rows(rounds, clock):
    def milliseconds(*functions):
        def timed(function):
            def contender():
                start, result = clock(), function()
                return clock() - start, result

            function()
            return contender

        return [f"{1e3 * s:.1f}" for s in in_turns([*map(timed, functions)], 3 * rounds)]

    def row(long, short):
        name, tensors, ours, loop, for_operator = long
        peers = [linear_attention(*for_operator(*tensors))] if for_operator else []
        forward = milliseconds(lambda: ours(*tensors), lambda: loop(*tensors), *peers)
        leaves = [tensor.requires_grad_() for tensor in short[1]]
        dy = torch.randn_like(ours(*leaves))
        training = [
            lambda f=f: torch.autograd.grad(f(*leaves), leaves, dy)[0] for f in (ours, loop)
        ]
        return [name, *forward, *["-"] * (not peers), *milliseconds(*training)]

    return map(row, kernels(PREFILL), kernels(TRAINED))


def show(header, rows):
    print(f"\n| {header} |\n{'|---' * (header.count('|') + 1)}|")
    for cells in rows:
        print("|", " | ".join(cells), "|", flush=True)


def main(*options):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"any of {', '.join(MODELS)}")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--layers", type=int, help="fewer than the published number, to be quick")
    parser.add_argument("--cpu-time", action="store_true", help="steadier on a busy machine")
    arguments = parser.parse_args(options or None)
    if unknown := set(arguments.models) - set(MODELS):
        parser.error(f"no such model: {', '.join(sorted(unknown))}")
    torch.set_num_threads(arguments.threads)
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    times, memory = [], []
    for name in arguments.models or MODELS if {*arguments.tables} - {"kernels"} else ():
        model = warmed(built(name, getattr(torch, arguments.dtype), arguments.layers), clock)
        if "memory" in arguments.tables:
            memory.append([name, *memory_row(model)])
        if "models" in arguments.tables:
            times.append([name, *model_row(model, arguments.rounds, clock)])
    if times:
        show("Model | Weights | Prefill, s | Gain | A token, s | Gain | Training, s | Gain", times)
    if memory:
        show("MiB | Prefill, stock | Accelerated | Training, stock | Accelerated", memory)
    if "kernels" in arguments.tables:
        forward = "Recurrence | Forward, ms | Loop | ONNX Runtime"
        show(f"{forward} | Training, ms | Loop", kernel_rows(arguments.rounds, clock))


if __name__ == "__main__":
    main()
