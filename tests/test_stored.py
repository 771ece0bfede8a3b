"""What users stored with a release must open in every later one.

Never record a file in data/ again. To add those of a new release, run this module as a script.
"""

import io
import pickle
import re
import zipfile
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import torchscript
from foreign_norms import PlainRMSNorm
from support import wave
from switching import calls, ours
from torch import nn
from torch.testing import assert_close

import torch_normops
from torch_normops import functional

DATA = Path(__file__).parent / "data"
FOLDERS = sorted(DATA.glob("release_*"))
RELEASES = pytest.mark.parametrize("release", FOLDERS, ids=lambda path: path.name)
FROM_0_2 = pytest.mark.parametrize("release", FOLDERS[1:], ids=lambda path: path.name)
X, WEIGHT, BIAS = wave(2, 4, 3, 5), 1 + wave(4), wave(5)[1:]


def with_parameters(norm):
    norm.load_state_dict({"weight": WEIGHT, "bias": BIAS})
    return norm


def own_modules():
    layers = torch_normops.nn
    norm = with_parameters(layers.GroupNorm(2, 4, activation="silu"))
    return nn.Sequential(norm, layers.L2Normalize(2), layers.Softmax(1), layers.LogSoftmax(-1))


def patched_model():
    norm = with_parameters(nn.GroupNorm(2, 4))
    model = nn.Sequential(nn.Sequential(norm, nn.SiLU()), nn.Softmax(1), nn.LogSoftmax(-1))
    torch_normops.patch(model)
    return model


def extrema(functions, x):
    """Results are indexed, since FX cannot unpack them."""
    pairs = functions.aminmax(x, dim=3), functions.max(x, 1), functions.min(x, 1)
    return (
        *(getattr(functions, name)(x) for name in ("max", "min", "argmax", "argmin")),
        *(functions.amax(x, 1), functions.amin(x, 2)),
        *(pair[i] for pair in pairs for i in (0, 1)),
    )


class WithExtrema(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = own_modules()

    def forward(self, x):
        both = functional.minmax(x, 2)
        return self.layers(x), *extrema(functional, x), *(both[i] for i in range(4))


def norms(layers):
    """Those of `torch.nn` or of ours, and another library's."""
    model = nn.Sequential(
        layers.LayerNorm(5), layers.InstanceNorm2d(4), layers.RMSNorm(5), PlainRMSNorm(5)
    )
    for parameter in model.parameters():
        parameter.data = 1 + wave(5)
    return model


def patched_norms():
    torch_normops.patch(model := norms(nn))
    return model


def every_drop_in():
    """FX graphs name them by module path, as pickle does."""
    return {name: getattr(functional, name) for name in functional.__all__}


def formula(normalizes):
    y = F.silu(F.group_norm(X.double(), 2, WEIGHT.double(), BIAS.double()))
    return (F.normalize(y, dim=2) if normalizes else y).softmax(1).log_softmax(-1).float()


def assert_runs(model, expected, kernels):
    with calls() as counts:
        assert_close(model(X), expected)
    assert ours(counts).keys() == kernels


PATCHED_KERNELS = {"group_norm", "softmax", "log_softmax"}
MODULE_KERNELS = PATCHED_KERNELS | {"l2_normalize"}


def assert_runs_with_extrema(model):
    expected = formula(normalizes=True), *extrema(torch, X), *X.min(2), *X.max(2)
    kernels = {"_max", "_min", "_argmax", "_argmin", "amax", "amin", "aminmax"}
    kernels |= {"reduce_max", "reduce_min", "reduce_minmax"}
    assert_runs(model, expected, MODULE_KERNELS | kernels)


def unpickled(path):
    return pickle.loads(path.read_bytes())


@RELEASES
def test_an_exported_program(release):
    assert_runs_with_extrema(torch.export.load(release / "program.pt2").module())


@RELEASES
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_torchscript_file(release):
    assert_runs(torchscript.load(release / "script.pt"), formula(normalizes=True), MODULE_KERNELS)


@RELEASES
def test_pickled_modules(release):
    assert_runs(unpickled(release / "modules.pickle"), formula(normalizes=True), MODULE_KERNELS)


@RELEASES
def test_a_pickled_graph_of_the_drop_ins(release):
    assert_runs_with_extrema(unpickled(release / "drop_ins_graph.pickle"))


@RELEASES
@pytest.mark.parametrize("name", ["patched_model", "patched_graph"])
def test_a_pickled_patched_model_and_its_graph(release, name):
    assert_runs(unpickled(release / f"{name}.pickle"), formula(normalizes=False), PATCHED_KERNELS)


@FROM_0_2
@pytest.mark.parametrize("name", ["norms", "patched_norms"])
def test_pickled_norms(release, name):
    expected = norms(nn).double()(X.double()).float()
    kernels = {"layer_norm", "instance_norm", "rms_norm"}
    assert_runs(unpickled(release / f"{name}.pickle"), expected, kernels)


@FROM_0_2
def test_a_pickled_loss(release):
    target = torch.arange(30).view(2, 3, 5) % 4
    expected = F.cross_entropy(X.double(), target, WEIGHT.double(), ignore_index=1)
    assert_close(unpickled(release / "loss.pickle")(X, target), expected.float())


@FROM_0_2
def test_every_drop_in_is_found_under_its_stored_name(release):
    stored = unpickled(release / "drop_ins.pickle")
    assert stored
    assert stored.items() <= every_drop_in().items()


@RELEASES
def test_no_file_holds_a_source_path(release):
    for path in release.iterdir():
        contents = [path.read_bytes()]
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                contents += map(archive.read, archive.namelist())
        assert not re.search(rb"/\w+\.py\b", b"".join(contents)), path.name


def record(folder):
    folder.mkdir()
    pickled = {
        "modules": own_modules(),
        "drop_ins_graph": torch.fx.symbolic_trace(WithExtrema()),
        "patched_model": patched_model(),
        "patched_graph": torch.fx.symbolic_trace(patched_model()),
        "norms": norms(torch_normops.nn),
        "patched_norms": patched_norms(),
        "loss": torch_normops.nn.CrossEntropyLoss(WEIGHT, ignore_index=1),
        "drop_ins": every_drop_in(),
    }
    for name, model in pickled.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(model, protocol=4))

    # Stack traces and debug records hold source paths, and a file loads without them.
    program = torch.export.export(WithExtrema(), (X,))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(program, folder / "program.pt2")
    torchscript.save(torchscript.script(own_modules()), script := io.BytesIO())
    with zipfile.ZipFile(script) as source, zipfile.ZipFile(folder / "script.pt", "w") as target:
        for name in source.namelist():
            if not name.endswith(".debug_pkl"):
                target.writestr(name, source.read(name))


if __name__ == "__main__":
    record(DATA / f"release_{torch_normops.__version__}")
