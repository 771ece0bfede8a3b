"""Real architectures from diffusers and transformers. Two are downloaded with their weights."""

import copy
import functools
import inspect
import json
import pickle
from dataclasses import replace

import pytest
import torch
from switching import calls, is_patched, ours, randomized
from torch.testing import assert_close

from torch_normops import patch, unpatch

pytestmark = pytest.mark.models

# What must run, forward and backward, and what of PyTorch's must then not.
GROUP_NORM = {"group_norm", "_group_norm_backward"}
SOFTMAX = {"softmax", "_softmax_backward"}
LAYER_NORM = {"layer_norm", "_layer_norm_backward"}
KERNELS = {
    "vae": GROUP_NORM,
    "unet": GROUP_NORM | LAYER_NORM,
    "segformer": SOFTMAX | LAYER_NORM,
    "wav2vec2": GROUP_NORM | LAYER_NORM,
    "minilm": SOFTMAX | LAYER_NORM | {"l2_normalize", "_l2_normalize_backward"},
}
STOCK_KERNELS = {"aten::native_group_norm", "aten::linalg_vector_norm"}


@pytest.fixture(scope="module")
def diffusers():
    import diffusers

    return diffusers


@functools.cache
def task_for(name):
    from benchmarks.architectures import ARCHITECTURES

    torch.manual_seed(0)
    task = ARCHITECTURES[name](small=True)
    if name in ("vae", "unet"):
        randomized(task.model)
    return task


def output_and_gradients(task):
    """The output, all gradients, and apart from them those of the norms, which are few."""
    output, _ = task.backpropagate()
    grads = {name: p.grad for name, p in task.model.named_parameters() if p.grad is not None}
    return (
        [output],
        list(grads.values()),
        [g for name, g in grads.items() if "norm" in name.lower()],
    )


def errors(results, exact):
    """The relative distance of each list of tensors."""

    def distance(tensors, oracles):
        gaps = [torch.dist(a.double(), b) for a, b in zip(tensors, oracles, strict=True)]
        return torch.stack(gaps).norm() / torch.stack([b.norm() for b in oracles]).norm()

    return torch.stack(list(map(distance, results, exact)))


def rounded_otherwise(task):
    """With a tenth of the inputs one step away."""

    def nudged(x):
        return x.where(torch.rand(x.shape) < 0.9, x.nextafter(2 * x))

    return replace(task, inputs=[nudged(x) if x.is_floating_point() else x for x in task.inputs])


@pytest.mark.fallback  # the libraries call max and min on integers too
@pytest.mark.parametrize("name", KERNELS)
def test_outputs_and_gradients_are_as_near_to_float64_as_stock(name):
    exact = output_and_gradients(task_for(name).to(torch.float64))
    for dtype in (torch.float32, torch.bfloat16):
        stock = task_for(name).to(dtype)
        with calls() as counts:
            results = output_and_gradients(stock.switched())
        assert set(ours(counts)) == KERNELS[name]
        assert not STOCK_KERNELS & set(counts)
        assert not (counts["normops::layer_norm"] and counts["aten::native_layer_norm"])
        assert counts["aten::_softmax"] == counts["normops::softmax"]  # override() runs ours in it
        assert results[0][0].dtype == dtype
        # One run is no yardstick: in wav2vec2, a nudge changes stock's own error up to sixfold.
        runs = [stock, rounded_otherwise(stock), rounded_otherwise(stock)]
        yardstick = torch.stack([errors(output_and_gradients(run), exact) for run in runs]).amax(0)
        assert (errors(results, exact) / yardstick).max() <= 3


@pytest.mark.fallback
@pytest.mark.parametrize("name", KERNELS)
def test_training_follows_the_stock_loss_curve(name):
    rate = 1e-6 if name in ("wav2vec2", "minilm") else 2e-5  # those two are trained already

    def losses(task):
        optimizer = torch.optim.AdamW(task.model.parameters(), rate, fused=True)
        curve = []
        for _ in range(6):
            curve.append(task.backpropagate()[1])
            optimizer.step()
        return torch.stack(curve)

    expected = losses(task_for(name).to(torch.float32))
    progress = (expected[0] - expected[-1]).item()
    assert progress > 1e-3 * expected[0]
    assert_close(losses(task_for(name).switched()), expected, rtol=0, atol=1e-3 * progress)


def test_segformers_class_map():
    task = task_for("segformer")
    with calls() as counts:
        class_map = task.switched().infer()
    assert counts["aten::argmax"] == counts["normops::_argmax"] == 1  # ours runs inside ATen's
    assert torch.equal(class_map, task.infer())


@pytest.mark.parametrize(
    ("name", "activation", "fused", "unfused"),
    [("vae", "silu", 22, 2), ("unet", "silu", 17, 4), ("wav2vec2", "gelu", 1, 0)],
)
def test_the_report_matches_what_runs(name, activation, fused, unfused):
    task = task_for(name).to(torch.float32)
    with calls() as before:
        expected = task.infer()
    report = patch(task.model)
    with calls() as after:
        task.infer()
    assert list(report.fused.values()) == [activation] * fused
    assert (len(report.unfused), len(report.skipped)) == (unfused, 0)
    assert after["normops::group_norm"] == fused + unfused
    assert before[f"aten::{activation}"] - after[f"aten::{activation}"] == fused
    unpatch(task.model)
    assert not is_patched(task.model)
    assert torch.equal(task.infer(), expected)


def assert_patch_changes_nothing(model, *inputs):
    """Returns the report."""
    randomized(model).double()
    expected = model(*inputs)
    report = patch(model)
    assert_close(model(*inputs), expected)
    return report


def resnet_inputs():
    return torch.randn(2, 8, 4, 4).double(), torch.randn(2, 6).double()


def resnet(cls, **options):
    return cls(in_channels=8, temb_channels=6, groups=2, **options)


@pytest.mark.parametrize(
    ("options", "fused"),
    [
        ({}, {"norm1": "silu", "norm2": "silu"}),
        ({"non_linearity": "gelu", "up": True}, {"norm1": "gelu", "norm2": "gelu"}),
        ({"time_embedding_norm": "scale_shift"}, {"norm1": "silu"}),
        ({"non_linearity": "mish"}, {}),
    ],
)
def test_resnet_blocks(options, fused, diffusers):
    block = resnet(diffusers.models.resnet.ResnetBlock2D, **options)
    assert assert_patch_changes_nothing(block, *resnet_inputs()).fused == fused


def test_the_unconditional_unet(diffusers):
    model = diffusers.UNet2DModel(
        down_block_types=["DownBlock2D"], up_block_types=["UpBlock2D"], block_out_channels=[32]
    )
    report = assert_patch_changes_nothing(model, torch.randn(1, 3, 4, 4).double(), 7)
    assert "conv_norm_out" in report.fused


@pytest.mark.parametrize("change", ["subclass", "new version", "wrapped"])
def test_a_changed_block_gets_the_unfused_swap(change, diffusers, monkeypatch):
    cls = diffusers.models.resnet.ResnetBlock2D

    def forward(self, x, temb):
        return self.nonlinearity(self.norm1(x) + 1)

    if change == "subclass":
        cls = type("Derived", (cls,), {"forward": forward})
    else:
        disguise = functools.wraps(cls.forward) if change == "wrapped" else lambda f: f
        monkeypatch.setattr(cls, "forward", disguise(forward))
    report = assert_patch_changes_nothing(resnet(cls), *resnet_inputs())
    reason = "no known activation follows it"
    if change == "wrapped":
        reason = "its parent has an unknown forward, that of ResnetBlock2D"
    assert report.unfused == {"norm1": reason, "norm2": reason}


def test_a_hook_added_to_a_patched_block_sees_the_norms_output(diffusers):
    block, seen = resnet(diffusers.models.resnet.ResnetBlock2D).double(), []
    stock, inputs = copy.deepcopy(block), resnet_inputs()
    patch(block)
    for either in (block, stock):
        either.norm2.register_forward_hook(lambda module, args, output: seen.append(output))
    assert_close(block(*inputs), stock(*inputs))
    assert_close(*seen)


@pytest.mark.parametrize("is_late", [False, True], ids=["before", "after"])
@pytest.mark.parametrize("target", ["", "norm1", "nonlinearity"])
def test_diffusers_own_hooks_go_on_working(target, is_late, diffusers):
    class Shift(diffusers.hooks.ModelHook):
        def post_forward(self, module, output):
            return output + 1

    block = resnet(diffusers.models.resnet.ResnetBlock2D).double()
    stock, inputs = copy.deepcopy(block), resnet_inputs()
    if is_late:
        patch(block)
    for either in (block, stock):
        hooks = diffusers.hooks.HookRegistry.check_if_exists_or_initialize(
            either.get_submodule(target)
        )
        hooks.register_hook(Shift(), "shift")
    assert ("norm1" in patch(block).fused) == (target == "")
    assert_close(block(*inputs), stock(*inputs))
    unpatch(block)
    assert torch.equal(block(*inputs), stock(*inputs))


def test_gradient_checkpointing():
    task = task_for("unet").to(torch.float64)
    checkpointed = task.switched()
    checkpointed.model.enable_gradient_checkpointing()
    assert_close(output_and_gradients(checkpointed), output_and_gradients(task))


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("family", ["Wav2Vec2", "Hubert"])
def test_transformers_checkpointing_repeats_the_fused_op_once(family):
    import transformers

    config = getattr(transformers, f"{family}Config")(
        conv_dim=[8] * 7, hidden_size=16, num_attention_heads=2, num_hidden_layers=0
    )
    model = getattr(transformers, f"{family}Model")(config)
    model.gradient_checkpointing_enable()
    sound = torch.randn(1, 800).double()
    assert assert_patch_changes_nothing(model.feature_extractor, sound).fused
    with calls() as counts:
        model.feature_extractor.conv_layers[0](sound[None]).sum().backward()
    assert ours(counts) == {"group_norm": 2, "_group_norm_backward": 1}
    assert "aten::gelu" not in counts


def test_a_patched_model_is_saved_and_copied_like_any_other(diffusers, tmp_path):
    stock = task_for("unet")
    model = stock.switched().model
    assert inspect.signature(model.forward) == inspect.signature(stock.model.forward)
    model.save_pretrained(tmp_path)
    assert (
        json.loads((tmp_path / "config.json").read_text())["_class_name"] == "UNet2DConditionModel"
    )
    loaded = diffusers.UNet2DConditionModel.from_pretrained(tmp_path, low_cpu_mem_usage=False)
    assert torch.equal(loaded(*stock.inputs).sample, stock.infer())
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert is_patched(twin)
        assert torch.equal(twin(*stock.inputs).sample, model(*stock.inputs).sample)


def test_a_patched_model_is_traced_with_its_fusions():
    task, graphs = task_for("unet").switched(), []

    def record(graph, inputs):
        graphs.append(graph)
        return graph

    output = torch.compile(task.model, backend=record, fullgraph=True)(*task.inputs).sample
    assert_close(output, task.infer())
    assert graphs[0].code.count("'silu'") == len(patch(task.model).fused)


def test_the_backend_fuses_every_pair_in_a_real_model():
    task = task_for("vae")
    decode = torch.compile(task.model.decoder, backend="normops", fullgraph=True)
    latent = torch.randn(1, 4, 8, 8)
    with torch.no_grad():
        assert_close(decode(latent), task.model.decoder(latent), rtol=1e-4, atol=1e-5)
        with calls() as counts:
            decode(latent)
    assert ours(counts) == {"group_norm": len(patch(copy.deepcopy(task.model.decoder)).fused)}


@pytest.mark.fallback
def test_the_benchmark_prints_a_row_for_each_model(capsys):
    from benchmarks import models

    names = ["gemma", "qwen", "unet3d", "dit", "video_vae", "vae", "segformer"]
    models.main([*names, "--small", "--rounds", "2"])
    rows = [line.split("|") for line in capsys.readouterr().out.splitlines() if "|" in line]
    peaks = {row[1].strip(): row[-2] for row in rows if " / " in row[-2]}
    assert len(peaks) == len(names)
    for name in ("Gemma-3-270M", "Stable Diffusion VAE"):
        stock, switched = map(float, peaks[name].split("/"))
        assert 0 < switched <= stock
    with pytest.raises(SystemExit):
        models.main(["resnet"])
