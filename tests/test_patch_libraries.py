"""Patched models of diffusers, transformers and MONAI, also in pipelines and under offloading."""

import copy
from functools import partial

import pytest
import torch
from support import channels_last, wave
from switching import calls, is_patched, ours, randomized
from test_patch_layout import KernelInputs
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from torch_normops import patch, unpatch
from torch_normops._patch.layers import CUDA_KEEPS_CHANNELS_LAST

pytestmark = pytest.mark.models
CPU = torch.device("cpu")


@pytest.fixture
def unet():
    import diffusers

    model = diffusers.UNet2DConditionModel(
        block_out_channels=[8, 8],
        down_block_types=["DownBlock2D", "CrossAttnDownBlock2D"],
        up_block_types=["CrossAttnUpBlock2D", "UpBlock2D"],
        layers_per_block=1,
        norm_num_groups=2,
        cross_attention_dim=8,
        attention_head_dim=2,
        sample_size=64,
    )
    return randomized(model).double().eval()


def infer(unet):
    latent, text = torch.linspace(-2, 2, 64).sin().view(1, 4, 4, 4), torch.ones(1, 2, 8)
    with torch.no_grad():
        return unet(latent.double(), 3, text.double()).sample


def test_a_pipeline_is_patched_and_hands_its_models_on(unet):
    import diffusers

    absent = ("text_encoder", "tokenizer", "safety_checker", "feature_extractor")
    pipeline = diffusers.StableDiffusionPipeline(
        vae=diffusers.AutoencoderKL(block_out_channels=[32]),
        unet=unet.float(),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        requires_safety_checker=False,
        **dict.fromkeys(absent),
    )
    report = patch(pipeline)
    assert {"unet.conv_norm_out", "vae.decoder.conv_norm_out"} <= report.fused.keys()
    assert len(str(report).splitlines()) == 4
    assert diffusers.StableDiffusionImg2ImgPipeline.from_pipe(pipeline).unet is unet
    unpatch(pipeline)
    assert not is_patched(unet)
    assert not is_patched(pipeline.vae)


def offload_each_layer(model):
    import accelerate

    accelerate.cpu_offload(model, CPU)
    return lambda: accelerate.hooks.remove_hook_from_module(model, recurse=True)


def offload_the_model(model):
    import accelerate

    return accelerate.cpu_offload_with_hook(model, CPU)[1].remove


def offload_groups(offload_type, **options):
    def offload(model):
        from diffusers.hooks import HookRegistry

        model.enable_group_offload(CPU, offload_type=offload_type, **options)
        registry = HookRegistry.check_if_exists_or_initialize(model)
        return lambda: registry.remove_hook("group_offloading")

    return offload


OFFLOADING = {
    "each layer": offload_each_layer,
    "the model": offload_the_model,
    "groups of blocks": offload_groups("block_level", num_blocks_per_group=1),
    "groups of leaves": offload_groups("leaf_level"),
}


@pytest.mark.parametrize(
    "steps",
    [
        ("patch", "offload"),
        ("offload", "patch"),
        ("patch", "offload", "remove"),
        ("offload", "patch", "remove"),
        ("offload", "remove", "patch"),
    ],
    ids=" ".join,
)
@pytest.mark.parametrize("kind", OFFLOADING)
def test_offloading_in_any_order_keeps_every_fusion(kind, steps, unet):
    with calls() as before:
        expected = infer(unet)
    report = patch(copy.deepcopy(unet))
    assert len(report.fused) == 17
    assert len(report.switched) == 21 + 12
    for step in steps:
        if step == "patch":
            assert patch(unet) == report
        elif step == "offload":
            remove = OFFLOADING[kind](unet)
        else:
            remove()
    with calls() as after:
        assert_close(infer(unet), expected)
    assert ours(after) == {"group_norm": 21, "layer_norm": 12}
    assert before["aten::silu"] - after["aten::silu"] == len(report.fused)
    assert patch(unet) == report
    unpatch(unet)
    with calls() as counts:
        assert torch.equal(infer(unet), expected)
    assert not ours(counts)


def test_a_fused_norm_gives_its_weights_back(unet):
    patch(unet)
    offload_each_layer(unet)
    infer(unet)
    assert all(parameter.is_meta for parameter in unet.parameters())


def test_any_other_hook_of_accelerate_sees_the_norms_output(unet):
    from accelerate import hooks

    class Shift(hooks.AlignDevicesHook):
        def post_forward(self, module, output):
            return output + 1

    stock = copy.deepcopy(unet)
    for either in (unet, stock):
        hooks.add_hook_to_module(either.conv_norm_out, Shift())
    assert patch(unet).unfused["conv_norm_out"] == "it has hooks"
    assert_close(infer(unet), infer(stock))


def test_a_copy_of_a_hooked_model_is_independent(unet):
    expected = infer(unet)
    offload_the_model(unet)
    patch(unet)
    twin = copy.deepcopy(unet)
    torch.nn.init.zeros_(unet.conv_norm_out.weight)
    unpatch(unet)
    with calls() as counts:
        assert_close(infer(twin), expected)
    assert "aten::native_group_norm" not in counts


def test_a_hook_that_is_removed_between_a_checkpoints_passes(unet):
    def gradients(model):
        model.train().enable_gradient_checkpointing()
        with model.mid_block.resnets[1].nonlinearity.register_forward_hook(lambda *_: None):
            output = model(torch.ones(1, 4, 4, 4).double(), 3, torch.ones(1, 2, 8).double())
        return torch.autograd.grad(output.sample.sin().sum(), list(model.parameters()))

    stock = copy.deepcopy(unet)
    patch(unet)
    assert_close(gradients(unet), gradients(stock))


class ChannelsLastConvolutions(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        return channels_last(result) if op is torch.ops.aten.convolution.default else result


@pytest.mark.parametrize(
    ("options", "stays"),
    [({}, [True, True]), ({"up": True}, [False, True]), ({"dropout": 0.5}, [True, False])],
)
def test_a_block_stays_channels_last_where_only_a_convolution_can_tell(options, stays):
    """Meta tensors get CUDA's layouts from GroupNorm, but not from a convolution."""
    from diffusers.models.resnet import ResnetBlock2D

    block = ResnetBlock2D(in_channels=8, groups=2, **options)
    patch(block.to("meta", memory_format=torch.channels_last))
    x, temb = channels_last(torch.empty(1, 8, 4, 4, device="meta")), torch.empty(1, 512)
    with ChannelsLastConvolutions(), KernelInputs() as inputs:
        block(x, temb.to("meta"))
    assert [not is_contiguous for is_contiguous in inputs.are_contiguous] == (
        [True, True] if CUDA_KEEPS_CHANNELS_LAST else stays
    )


def segmenter(name, **options):
    import monai

    model = getattr(monai.networks.nets, name)(spatial_dims=3, in_channels=1, **options)
    return model, monai.data.MetaTensor(wave(1, 1, 8, 8, 8))


def dynunet(res_block):
    levels = {"kernel_size": [3] * 3, "strides": [1, 2, 2], "upsample_kernel_size": [2, 2]}
    return segmenter("DynUNet", out_channels=2, filters=[4] * 3, res_block=res_block, **levels)


def video_vae(name, **options):
    import diffusers

    return getattr(diffusers, "AutoencoderKL" + name)(**options), wave(1, 3, 5, 16, 16)


NARROW = {"block_out_channels": [8] * 4, "layers_per_block": 1, "latent_channels": 4}
# Each with how many norms are switched and fused. A sum or a modulation follows the others.
FUSING = {
    "SegResNet": (partial(segmenter, "SegResNet", blocks_down=[1, 1], blocks_up=[1]), 7, 7),
    "DynUNet": (partial(dynunet, False), 10, 10),
    "residual DynUNet": (partial(dynunet, True), 13, 7),
    "Wan": (partial(video_vae, "Wan", base_dim=4, z_dim=4, num_res_blocks=1), 36, 34),
    "Hunyuan": (partial(video_vae, "HunyuanVideo", norm_num_groups=2, **NARROW), 36, 34),
    "Hunyuan 1.5": (
        partial(video_vae, "HunyuanVideo15", **NARROW | {"block_out_channels": [8] * 5}),
        42,
        40,
    ),
    "CogVideoX": (partial(video_vae, "CogVideoX", norm_num_groups=2, **NARROW), 34, 13),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", FUSING)
def test_segmenters_and_video_vaes_are_fused(name):
    make, switched, fused = FUSING[name]
    model, x = make()
    stock = copy.deepcopy(randomized(model).double())
    report = patch(model)
    assert (len(report.switched), len(report.fused), report.skipped) == (switched, fused, {})

    def results(model):
        y = model(x.double())
        y = getattr(y, "sample", y)
        return y, torch.autograd.grad(y.square().sum(), list(model.parameters()), allow_unused=True)

    actual, expected = results(model), results(stock)
    assert type(actual[0]) is type(expected[0])
    assert_close(actual, expected)

    x, called = (
        torch.Tensor(x).double(),
        [],
    )  # a MetaTensor gets the activation as a call of its own
    with torch.no_grad(), calls() as after:
        model(x)
    for norm in map(stock.get_submodule, report.fused):
        norm.register_forward_hook(lambda *_: called.append(None))
    with torch.no_grad(), calls() as before:
        stock(x)
    activations = ("aten::silu", "aten::relu_", "aten::leaky_relu_")
    # Wan's upsamplers hand on a permuted layout, for which the activation is a call of its own.
    in_steps = 4 if name == "Wan" else 0
    assert sum(before[op] - after[op] for op in activations) == len(called) - in_steps >= fused


@pytest.mark.parametrize("family", ["Llama", "Gemma3Text", "Qwen3", "Cohere", "Olmo"])
def test_every_norm_of_a_language_model_runs_our_kernel(family):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 8, "vocab_size": 32}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    options = {"use_qk_norm": True, "eos_token_id": 1, "bos_token_id": 1}
    config = getattr(transformers, f"{family}Config")(**sizes, **counts, **options)
    model = randomized(transformers.AutoModel.from_config(config))
    tokens = torch.arange(10).view(2, 5)
    expected = model(tokens).last_hidden_state
    offload_each_layer(model)
    report = patch(model)
    with calls() as counts:
        assert_close(model(tokens).last_hidden_state, expected)
    assert not report.skipped
    assert sum(ours(counts).values()) == len(report.switched) >= 5
