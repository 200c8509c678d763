"""Accelerated transformers models against stock. backend="cpu" leaves no call to stock."""

import copy
import io
import logging
from pathlib import Path

import pytest
import torch

from processes import run_python
from recurra import CannotRun
from recurra.torch import accelerate, explain, restore
from tiny_transformers import MODELS, VOCABULARY, tiny

pytestmark = pytest.mark.slow

OF_TOKENS = [kind for kind in MODELS if kind != "liquid_codec"]
ONE_OF_EACH = ["mamba", "mamba2", "qwen3_5", "kimi_linear", "lfm2", "rwkv"]
LENGTHS = [5, 3, 4]
PACKED = {
    "position_ids": torch.cat([torch.arange(n) for n in LENGTHS])[None],
    "seq_idx": torch.arange(3).repeat_interleave(torch.tensor(LENGTHS))[None].int(),
    "cu_seq_lens_q": torch.tensor([0, 5, 8, 12]).int(),
    "cu_seq_lens_k": torch.tensor([0, 5, 8, 12]).int(),
    "max_length_q": 5,
    "max_length_k": 5,
}


def pair(kind, backend="cpu", **options):
    stock = tiny(kind, **options)
    return accelerate(copy.deepcopy(stock), backend=backend), stock


def tokens(*shape):
    return torch.randint(3, VOCABULARY, shape, generator=torch.Generator().manual_seed(1))


def backends(model, *args, **kwargs):
    return {each.backend for each in explain(model, *args, **kwargs)}


def error(got, expected):
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    return float((got.float() - expected).detach().abs().max() / expected.detach().abs().max())


def gradients(model, output):
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(2))
    parameters = [p for p in model.parameters() if p.requires_grad]
    return torch.autograd.grad((output * weights).sum(), parameters, materialize_grads=True)


def assert_same_gradients(got, expected):
    floor = 1e-2 * max(float(each.abs().max()) for each in expected)
    for a, b in zip(got, expected, strict=True):
        assert (a - b).abs().max() <= 2e-4 * max(float(b.abs().max()), floor)


def test_every_type_that_calls_the_hooks_is_tested():
    import transformers

    files = (Path(transformers.__file__).parent / "models").glob("*/modeling_*.py")
    hooked = {f.parent.name for f in files if "_from_hub_with_fallback(" in f.read_text("utf-8")}
    assert hooked | {"rwkv"} == set(MODELS)


@pytest.mark.parametrize("kind", MODELS)
def test_outputs_and_gradients_with_left_padding(kind):
    ours, stock = (model.train() for model in pair(kind))
    mask = (torch.arange(11) >= torch.tensor([[0], [4]])).long()
    given = {"input_ids": tokens(2, 11), "attention_mask": mask, "use_cache": False}
    if kind == "liquid_codec":
        given, mask = {"latents": torch.randn(2, 48, 3)}, torch.ones(2)
    assert backends(ours, **given) == {"cpu"}
    got, expected = (model(**given)[0][mask == 1] for model in (ours, stock))
    assert error(got, expected) < 5e-5
    assert_same_gradients(gradients(ours, got), gradients(stock, expected))


@pytest.mark.parametrize("kind", OF_TOKENS)
@torch.no_grad()
def test_decoding_and_going_on_from_a_cache(kind):
    results = []
    for model in pair(kind):
        cache, outputs = {}, []
        for piece in tokens(2, 12).split([2, 1, 1, 7, 1], 1):
            output = model(piece, use_cache=True, **cache)
            names = {"cache", "cache_params", "past_key_values", "state"} & output.keys()
            cache = {name: output[name] for name in names}
            outputs.append(output[0])
        assert len(cache) == 1
        results.append(torch.cat(outputs, 1))
    assert error(*results) < 5e-5


@pytest.mark.parametrize("backend", ["cpu", "auto"])
@pytest.mark.parametrize("kind", [kind for kind in OF_TOKENS if kind != "glm5_next"])
def test_generate_gives_the_same_tokens(kind, backend):
    mask = (torch.arange(6) >= torch.tensor([[0], [2]])).long()
    options = {"attention_mask": mask, "do_sample": False, "max_new_tokens": 6, "min_new_tokens": 6}
    got, expected = (model.generate(tokens(2, 6), **options) for model in pair(kind, backend))
    assert got.shape == (2, 12) and got.equal(expected)


@pytest.mark.parametrize("kind", ["mamba2", "bamba", "jamba", "qwen3_5", "kimi_linear"])
def test_beams_and_speculation_reorder_and_roll_back_the_state(kind):
    prompt = tokens(1, 4).repeat(1, 3)
    for options in [{"num_beams": 2}] + [{"prompt_lookup_num_tokens": 3}] * (kind != "mamba2"):
        got, expected = (m.generate(prompt, max_new_tokens=8, **options) for m in pair(kind))
        assert got.equal(expected)


@pytest.mark.parametrize("kind", ONE_OF_EACH)
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_is_as_near_to_float32_as_stock_is(kind, autocast):
    ours, stock = (model if autocast else model.bfloat16() for model in pair(kind))
    exact, x = copy.deepcopy(stock).float(), tokens(2, 33)
    with torch.autocast("cpu", enabled=autocast):
        outputs = [model(x, use_cache=False).logits for model in (ours, stock)]
    assert outputs[0].dtype is outputs[1].dtype
    outputs.append(exact(x, use_cache=False).logits)
    found = [gradients(m, y) for m, y in zip((ours, stock, exact), outputs, strict=True)]
    for got, theirs, expected in outputs, [torch.cat([g.flatten() for g in gs]) for gs in found]:
        assert (got - expected).norm() < 1.5 * (theirs - expected).norm()
    with torch.autocast("cpu", enabled=autocast):
        assert ours.generate(x, max_new_tokens=3, min_new_tokens=3).shape == (2, 36)


@pytest.mark.parametrize("kind", OF_TOKENS)
def test_packed_sequences_stay_apart_or_go_as_in_stock(kind):
    ours, stock = pair(kind, "auto")
    x = tokens(1, 12)
    if kind in ("falcon_mamba", "inkling", "jamba", "mamba", "rwkv"):  # no hook is told of them
        assert error(*(m(x, use_cache=False, **PACKED)[0] for m in (ours, stock))) < 5e-5
        return
    for model in [stock] + [ours] * (kind == "zamba"):
        with pytest.raises(ValueError, match="can't keep packed sequences apart"):
            model(x, use_cache=False, **PACKED)
    if kind != "zamba":
        got = ours(x, use_cache=False, **PACKED)[0]
        expected = torch.cat([stock(part, use_cache=False)[0] for part in x.split(LENGTHS, 1)], 1)
        assert error(got, expected) < 5e-5
        assert_same_gradients(gradients(ours, got), gradients(stock, expected))


@torch.no_grad()
def test_the_edges_alone_reach_the_convolution_too_or_are_refused():
    ours, stock = pair("qwen3_5", "auto")
    x, packed = tokens(1, 12), {k: v for k, v in PACKED.items() if k != "seq_idx"}
    expected = torch.cat([stock(part).logits for part in x.split(LENGTHS, 1)], 1)
    assert error(ours(x, use_cache=False, **packed).logits, expected) < 5e-5
    for edges in [0, 5, 11], [0, 8, 5, 12], [1, 12]:
        with pytest.raises(ValueError, match="can't keep packed"):
            ours(x, use_cache=False, **packed | {"cu_seq_lens_q": torch.tensor(edges)})
    with pytest.raises(ValueError, match="`causal_conv1d_fn` can't keep packed"):
        pair("qwen4_exp", "auto")[0](x, use_cache=False, **packed)


@pytest.mark.parametrize("kind", ["mamba", "mamba2", "qwen3_5"])
def test_gradient_checkpointing_and_second_derivatives(kind):
    found = []
    for model in pair(kind, attn_implementation="eager"):
        model.train().gradient_checkpointing_enable()
        loss = model(tokens(2, 5), labels=tokens(2, 5), use_cache=False).loss
        first = torch.autograd.grad(loss, [*model.parameters()], create_graph=True)
        found.append((first, gradients(model, sum(g.square().sum() for g in first))))
    for got, expected in zip(*found, strict=True):
        assert_same_gradients(got, expected)


def test_gradients_flow_although_the_cache_is_overwritten():
    found = []
    for model in pair("mamba2"):
        with torch.no_grad():
            cache = model(tokens(2, 4), use_cache=True).cache_params
        found.append(gradients(model, model(tokens(2, 5), cache_params=cache).logits))
    assert_same_gradients(*found)


@pytest.mark.parametrize("kind", ONE_OF_EACH)
def test_saving_copying_and_restoring(kind, tmp_path):
    ours, stock = pair(kind)
    x = tokens(1, 5)
    assert not explain(stock, x)
    for name, model in {"ours": ours, "stock": stock}.items():
        model.save_pretrained(tmp_path / name)
    files = [{f.name: f.read_bytes() for f in (tmp_path / n).iterdir()} for n in ("ours", "stock")]
    assert files[0] == files[1]
    torch.save(ours, file := io.BytesIO())
    copies = copy.deepcopy(ours), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert not explain(restore(accelerate(ours)), x)
    assert ours(x).logits.equal(stock(x).logits)
    for parameter in ours.parameters():
        parameter.detach().zero_()
    for model in copies:
        assert backends(model, x) == {"cpu"} and error(model(x).logits, stock(x).logits) < 5e-5


@pytest.mark.parametrize("kind", ["mamba2", "rwkv"])
@torch.no_grad()
def test_a_compiled_or_exported_graph_has_stocks_operations(kind):
    ours, stock = pair(kind, "auto")
    x, expected = tokens(1, 4), stock(tokens(1, 4), use_cache=False).logits
    compiled = torch.compile(ours, backend="eager", fullgraph=True)
    assert compiled(x, use_cache=False).logits.equal(expected)
    exported = torch.export.export(ours, (x,), {"use_cache": False}).module()
    assert exported(x, use_cache=False).logits.equal(expected)


@pytest.mark.parametrize(
    ("change", "options", "reason"),
    [
        (lambda model: model.double(), {}, "float64"),
        (lambda model: model.to("meta"), {}, "not on the CPU"),
        (lambda model: model, {"hidden_act": "gelu"}, "its activation is 'gelu'"),
    ],
)
def test_a_call_that_is_left_to_stock_says_why(change, options, reason, caplog, unreported):
    ours, stock = map(change, pair("mamba", "auto", **options))
    x = tokens(1, 5).to(ours.device)
    with caplog.at_level(logging.INFO, "recurra"):
        first = explain(ours, x, use_cache=False)[0]
    assert first.backend == "vendor" and reason in first.backend_reason and reason in caplog.text
    assert x.is_meta or error(ours(x).logits, stock(x).logits) < 5e-5
    with pytest.raises(CannotRun, match=reason):
        change(pair("mamba", "cpu", **options)[0])(x, use_cache=False)


@torch.inference_mode()
def test_a_step_of_a_small_state_is_left_to_stock():
    for rows, expected in (1, {"cpu", "vendor"}), (64, {"cpu"}):
        ours, _ = pair("mamba", "auto")
        cache = ours(tokens(rows, 4), use_cache=True).cache_params
        assert backends(ours, tokens(rows, 1), cache_params=cache) == expected
    rwkv, _ = pair("rwkv", "auto")
    found = [backends(rwkv, tokens(*shape)) for shape in ((1, 1), (1, 2), (256, 1))]
    assert found == [{"vendor"}, {"cpu"}, {"cpu"}]
    assert backends(accelerate(ours, backend="vendor"), tokens(1, 4)) == {"vendor"}


def test_what_is_left_alone_is_logged(caplog):
    def left(model, **options):
        caplog.clear()
        accelerate(model, **options)
        return caplog.text

    assert "it is on meta" in left(tiny("mamba").to("meta"))
    assert "only on the cpu back end" in left(tiny("mamba"), backend="cuda")
    model = tiny("mamba", num_hidden_layers=1)
    holder = model.backbone.layers[0].mixer._kernel_funcs["selective_scan_fn"]
    holder.forward = other = type(holder).forward.__get__(holder)
    assert "mamba_selective_scan has been replaced already" in left(model)
    assert not explain(model, tokens(1, 3))
    assert restore(model) and vars(holder)["forward"] is other


def test_a_hook_with_other_parameters_is_refused(caplog, monkeypatch):
    model = tiny("mamba", num_hidden_layers=1)
    forward = type(model.backbone.layers[0].mixer._kernel_funcs["causal_conv1d_fn"]).forward
    signature = forward.__signature__
    renamed = [
        p.replace(name=p.name.replace("bias", "gain")) for p in signature.parameters.values()
    ]
    monkeypatch.setattr(forward, "__signature__", signature.replace(parameters=renamed))
    assert not explain(accelerate(model), tokens(1, 3))
    assert "has another causal_conv1d_fn" in caplog.text


def test_without_the_kernels_package_it_names_the_extra():
    done = run_python(
        """
        import sys, recurra.torch
        assert "transformers" not in sys.modules
        sys.modules["kernels"] = None
        from tiny_transformers import tiny
        recurra.torch.accelerate(tiny("qwen3_5"))
        """
    )
    assert "left model.layers.0.linear_attn" in done.stderr
    assert "pip install 'recurra[transformers]'" in done.stderr


def test_the_benchmark_runs_and_its_contenders_agree(capsys, monkeypatch):
    import language_models

    monkeypatch.setattr(language_models, "PREFILL", 64)
    language_models.main("Mamba2-130m", "--layers", "1", "--rounds", "1")
    rows = [line for line in capsys.readouterr().out.splitlines() if "Mamba" in line]
    assert len(rows) == 4 and "failed" not in "".join(rows)
