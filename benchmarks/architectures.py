"""Real architectures, each with an input and the way that a user would switch it over."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Literal

import diffusers
import torch
import torch.nn.functional as F
import transformers
from diffusers.models.attention import BasicTransformerBlock
from torch import Tensor, nn

import torch_normops

CLASSES_IN_CT = 118  # as in TotalSegmentator, with the background


@dataclass(frozen=True)
class Task:
    """Models are in eval mode throughout, so that dropout cannot tell two runs apart."""

    title: str
    model: nn.Module
    inputs: tuple[Tensor, ...]
    call: Callable[..., Tensor]  # takes the model and the inputs
    way: Literal["patch", "override", "both"]
    finish: Callable[[Tensor], Tensor] = lambda output: output  # for inference only
    context: Callable[[], AbstractContextManager[Any]] = nullcontext

    def to(self, dtype: torch.dtype, device: str = "cpu") -> "Task":
        """An independent copy."""
        inputs = [x.to(device, dtype if x.is_floating_point() else None) for x in self.inputs]
        model = nn.Module.to(copy.deepcopy(self.model), device, dtype)
        return replace(self, model=model, inputs=tuple(inputs))

    def switched(self) -> "Task":
        """A copy that runs our kernels."""
        twin = replace(self, model=copy.deepcopy(self.model))
        if self.way != "override":
            torch_normops.patch(twin.model)
        return twin if self.way == "patch" else replace(twin, context=torch_normops.override)

    def compiled(self, backend: str) -> "Task":
        call, finish = (torch.compile(f, backend=backend) for f in (self.call, self.finish))
        return replace(self, call=call, finish=finish)

    def infer(self) -> Tensor:
        with torch.no_grad(), self.context():
            return self.finish(self.call(self.model, *self.inputs))

    def backpropagate(self) -> tuple[Tensor, Tensor]:
        """Leaves fresh gradients of a squared error in the model. Returns output and loss."""
        self.model.zero_grad()
        with self.context():
            output = self.call(self.model, *self.inputs)
        target = torch.arange(output.size(-1), device=output.device).sin()
        loss = (output - target).square().mean()
        loss.backward()
        return output.detach(), loss.detach()


def vae(small: bool) -> Task:
    widths, side = ((16, 32), 16) if small else ((128, 256, 512, 512), 128)
    model = diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * len(widths),
        up_block_types=("UpDecoderBlock2D",) * len(widths),
        block_out_channels=widths,
        layers_per_block=1 if small else 2,
        norm_num_groups=widths[0] // 4,
    )
    return Task(
        "Stable Diffusion VAE",
        model.eval(),
        (torch.randn(1, 3, side, side),),
        lambda model, image: model(image).sample,
        "patch",
    )


def unet(small: bool) -> Task:
    widths, side = ((16, 32), 8) if small else ((128, 256, 512, 512), 32)
    model = diffusers.UNet2DConditionModel(
        down_block_types=("CrossAttnDownBlock2D",) * (len(widths) - 1) + ("DownBlock2D",),
        up_block_types=("UpBlock2D",) + ("CrossAttnUpBlock2D",) * (len(widths) - 1),
        block_out_channels=widths,
        layers_per_block=1 if small else 2,
        norm_num_groups=widths[0] // 4,
        cross_attention_dim=768,
    )
    return Task(
        "Stable Diffusion UNet",
        model.eval(),
        (torch.randn(2, 4, side, side), torch.tensor([10, 700]), torch.randn(2, 77, 768)),
        lambda model, *inputs: model(*inputs).sample,
        "patch",
    )


def segformer(small: bool) -> Task:
    side = 64 if small else 512
    config = transformers.SegformerConfig(num_labels=150, attn_implementation="eager")

    def class_map(logits: Tensor) -> Tensor:
        return F.interpolate(logits, (side, side), mode="bilinear")[0].argmax(0)

    return Task(
        "SegFormer-B0",
        transformers.SegformerForSemanticSegmentation(config).eval(),
        (torch.randn(1, 3, side, side),),
        lambda model, image: model(image).logits,
        "override",
        class_map,
    )


def wav2vec2(small: bool) -> Task:
    seconds = 0.5 if small else 5
    return Task(
        "wav2vec2",
        transformers.Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h").eval(),
        (torch.randn(1, int(16000 * seconds)),),
        lambda model, sound: model(sound).logits,
        "patch",
    )


def minilm(small: bool) -> Task:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    count, length = (2, 24) if small else (8, 256)
    sentence = "A short sentence is padded, and a long one is cut. "
    texts = [sentence * (1 + index * length // (8 * count)) for index in range(count)]
    tokens = transformers.AutoTokenizer.from_pretrained(name)(
        texts, padding="max_length", truncation=True, max_length=length, return_tensors="pt"
    )

    def embed(model: nn.Module, ids: Tensor, mask: Tensor) -> Tensor:
        states = model(ids, attention_mask=mask).last_hidden_state
        return F.normalize((states * mask.unsqueeze(-1)).sum(1))

    return Task(
        "MiniLM",
        transformers.AutoModel.from_pretrained(name, attn_implementation="eager").eval(),
        (tokens["input_ids"], tokens["attention_mask"]),
        embed,
        "override",
    )


def unet3d(small: bool) -> Task:
    from monai.networks.nets import DynUNet  # here, since MONAI 1.6 fails to import on torch 2.16

    widths, side = ((4, 8, 16), 8) if small else ((32, 64, 128, 256), 64)
    model = DynUNet(
        spatial_dims=3,
        in_channels=1,
        out_channels=CLASSES_IN_CT,
        kernel_size=[3] * len(widths),
        strides=[1] + [2] * (len(widths) - 1),
        upsample_kernel_size=[2] * (len(widths) - 1),
        filters=widths,
    )
    return Task(
        "3-D U-Net",
        model.eval(),
        (torch.randn(1, 1, side, side, side),),
        lambda model, volume: model(volume),
        "both",
        lambda logits: logits.argmax(1),
    )


def dit(small: bool) -> Task:
    heads, head_width, tokens = (2, 8, 16) if small else (16, 72, 1024)
    width = heads * head_width
    block = BasicTransformerBlock(
        width,
        heads,
        head_width,
        activation_fn="gelu-approximate",
        num_embeds_ada_norm=1000,
        attention_bias=True,
        norm_type="ada_norm_zero",
        norm_elementwise_affine=False,
    )
    return Task(
        "DiT-XL block",
        block.eval(),
        (torch.randn(1, tokens, width), torch.tensor([500]), torch.tensor([7])),
        lambda model, x, time, label: model(x, timestep=time, class_labels=label),
        "patch",
    )


def video_vae(small: bool) -> Task:
    width, side = (4, 2) if small else (96, 6)
    return Task(
        "Wan video VAE",
        diffusers.AutoencoderKLWan(base_dim=width, num_res_blocks=1 if small else 2).eval(),
        (torch.randn(1, 16, 2, side, side),),
        lambda model, latent: model.decode(latent).sample,
        "patch",
    )


ARCHITECTURES = {
    build.__name__: build
    for build in (unet3d, dit, video_vae, vae, unet, segformer, wav2vec2, minilm)
}
