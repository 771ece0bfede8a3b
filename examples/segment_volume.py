"""Takes a volume through a 3-D U-Net to a class for each voxel."""

import argparse

import torch
from monai.networks.nets import DynUNet

import torch_normops

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--side", type=int, default=96, help="of the volume, a multiple of 8")
parser.add_argument("--classes", type=int, default=118)
parser.add_argument("--weights", help="a state dict for this network (default: random weights)")
options = parser.parse_args()

model = DynUNet(
    spatial_dims=3,
    in_channels=1,
    out_channels=options.classes,
    kernel_size=[3, 3, 3, 3],
    strides=[1, 2, 2, 2],
    upsample_kernel_size=[2, 2, 2],
).eval()
if options.weights:
    model.load_state_dict(torch.load(options.weights))
print(torch_normops.patch(model))

volume = torch.randn(1, 1, options.side, options.side, options.side)  # in the place of a scan
with torch.inference_mode():
    class_map = torch_normops.functional.argmax(model(volume), 1)
print(f"{len(class_map.unique())} classes in a map of {list(class_map.shape)}")
