"""Tells builds of torch apart. setup.py runs this file too, so it imports none of ours."""

import re

import torch

RELEASE = tuple(map(int, torch.__version__.split(".")[:2]))


def identify(with_cuda: bool) -> str:
    """The same text for every torch that one build of our kernels works with.

    The CPU and CUDA builds of a release have one C++ interface, so +cpu and +cu130 are left out.
    Source builds can share a version and differ in that interface, so the commit is in.
    """
    facts = [f"commit {torch.version.git_version[:10]}"]
    if not torch.compiled_with_cxx11_abi():
        facts.append("the old C++ ABI")
    if with_cuda:
        cuda = torch.version.cuda
        facts.append(f"CUDA {cuda.partition('.')[0]}" if cuda else "no CUDA")
    version = re.sub(r"\+(cpu|cu\d+)$", "", torch.__version__)
    return f"{version} ({', '.join(facts)})"
