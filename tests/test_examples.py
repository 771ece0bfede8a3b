"""The scripts in examples/, at a tiny size."""

import runpy
from pathlib import Path

import pytest

from torch_normops import count_calls

pytestmark = pytest.mark.models
ROOT = Path(__file__).parents[1]


@pytest.fixture
def run(monkeypatch, capsys):
    """Gives what the script printed, and the calls of our operators."""

    def run(name, *arguments):
        monkeypatch.setattr("sys.argv", [name, *map(str, arguments)])
        with count_calls() as counts:
            runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        assert not counts.fallbacks
        return capsys.readouterr().out, counts.calls

    return run


def test_sampling(run):
    printed, calls = run("sample_text.py", "--prompt", "Dear Sir", "--samples", 2, "--tokens", 3)
    assert printed.count("Dear Sir") == 2
    assert calls["sample"] == 3


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_fine_tuning(run, tmp_path):
    options = "--steps", 2, "--tokens", 8, "--output", tmp_path
    printed, calls = run("fine_tune_lora.py", ROOT / "README.md", *options)
    assert "step 2: loss" in printed
    assert calls["_linear_log_probs_backward"] == 2
    assert (tmp_path / "adapter_config.json").exists()


def test_segmentation(run):
    printed, calls = run("segment_volume.py", "--side", 16, "--classes", 3)
    assert "3 classes in a map of [1, 16, 16, 16]" in printed
    assert calls == {"instance_norm": 14, "_argmax": 1}
