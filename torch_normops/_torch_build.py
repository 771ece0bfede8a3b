"""Tells builds of torch apart. setup.py runs this file too, so it imports only torch."""

import torch


def identify(with_cuda: bool) -> str:
    """The same text for every torch that one build of our kernels works with.

    The CPU and CUDA builds of a release have one C++ interface, so the version's local part is
    left out. Source builds can share a version and differ in that interface, so the commit is in.
    """
    facts = [f"commit {torch.version.git_version[:10]}"]
    if not torch.compiled_with_cxx11_abi():
        facts.append("the old C++ ABI")
    if with_cuda:
        cuda = torch.version.cuda
        facts.append(f"CUDA {cuda.partition('.')[0]}" if cuda else "no CUDA")
    return f"{torch.__version__.partition('+')[0]} ({', '.join(facts)})"
