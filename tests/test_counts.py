"""`count_calls` shows what ran."""

import pytest
import torch
from support import wave
from torch import nn
from torch.overrides import BaseTorchFunctionMode

from torch_normops import count_calls, functional, override, patch


@pytest.mark.fallback
def test_kernels_and_fallbacks_are_counted_apart():
    class Passive(BaseTorchFunctionMode):
        pass

    model, x = nn.Sequential(nn.LayerNorm(3), nn.ReLU(), nn.LayerNorm(3)), wave(2, 3)
    patch(model)
    model(x)
    with count_calls() as counts:
        model(x).sum().backward()
        with override():
            x.softmax(1)
        functional.amax(x.long())
        with Passive():
            model(x)
    model(x)
    assert str(counts) == (
        "5 ran our kernels, 3 fell back\n"
        "      2 layer_norm\n"
        "      2 _layer_norm_backward\n"
        "      1 softmax\n"
        "      2 LayerNorm fell back for calls under a TorchFunctionMode or an ONNX export\n"
        "      1 amax fell back for dtype torch.int64"
    )


def test_compiled_code_is_counted_and_not_compiled_again():
    torch.compiler.reset()
    softmax = torch.compile(lambda x: functional.softmax(x, 0), backend="eager", fullgraph=True)
    softmax(x := wave(3))
    with torch._dynamo.config.patch(error_on_recompile=True), count_calls() as counts:
        softmax(x)
    assert counts.calls == {"softmax": 1}


def test_a_running_profiler_is_not_disturbed():
    with count_calls() as counts:
        with pytest.raises(RuntimeError, match="running already"), count_calls():
            pass
        functional.softmax(wave(3), 0)
    assert counts.calls == {"softmax": 1}
