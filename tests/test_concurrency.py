"""Python threads and forked workers. test_determinism.py has PyTorch's own threads."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from checks import assert_same_bits, with_gradients
from processes import ROOT, run
from support import SAMPLEWISE, WALKS, ops, threads

import torch_normops
from torch_normops import functional, random

KEY_AND_COUNTER = random.key_counter((1, 2))
KERNEL_CALLS = {
    **SAMPLEWISE,
    "group_norm_": lambda x: ops.group_norm_(x, 1),
    "truncated_normal": lambda x: ops.stateless_truncated_normal(x.shape, *KEY_AND_COUNTER),
    "functional.group_norm": lambda x: functional.group_norm(x, 1),
    "functional.softmax": lambda x: functional.softmax(x, 1),
    "functional.log_softmax": lambda x: functional.log_softmax(x, 1),
    "functional.normalize": functional.normalize,
    "functional.max": lambda x: functional.max(x, 1),
    "functional.argmax": functional.argmax,
    "functional.aminmax": functional.aminmax,
}


def every_result(seed):
    """Forward and backward, for every family, on a tensor of this seed's own."""
    with torch_normops.strict():
        x = random.truncated_normal(WALKS[seed % len(WALKS)], (seed, 0))
        results = [x, functional.softmax(x, 1), functional.group_norm(x, 1)]
        for call in SAMPLEWISE.values():
            results += with_gradients(call, [x], call(x))
        return results


def test_python_threads_at_once():
    seeds, workers = range(12), 4
    expected, together = [every_result(seed) for seed in seeds], threading.Barrier(workers)

    def work(seed):
        together.wait()
        return every_result(seed)

    with ThreadPoolExecutor(workers) as pool:
        for results, alone in zip(pool.map(work, [*seeds] * 3), expected * 3, strict=True):
            assert_same_bits(results, alone)


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="counts Linux's threads")
def test_a_kernel_uses_pytorchs_threads():
    """A build whose OpenMP is not PyTorch's would run on one thread, and say nothing."""
    x = torch.randn(64, 4096)

    def threads_started():
        # Each Python thread gets a team of its own, the first time that it needs one.
        before = set(Path("/proc/self/task").iterdir())
        ops.softmax(x, [1])
        return len(set(Path("/proc/self/task").iterdir()) - before)

    with threads(3), ThreadPoolExecutor(1) as pool:
        assert pool.submit(threads_started).result() >= 2


def lets_another_thread_run(call):
    """With switching turned off, another thread can run only if the call releases the GIL."""
    go, has_run, results = threading.Event(), [], []
    other = threading.Thread(target=lambda: has_run.append(go.wait()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        other.start()
        go.set()
        while not has_run and len(results) < 200:
            results.append(call())  # kept, since freeing a tensor releases the GIL too
        return bool(has_run)
    finally:
        sys.setswitchinterval(interval)
        other.join()


@pytest.mark.parametrize("name", KERNEL_CALLS)
def test_the_gil_is_released_during_a_kernel(name):
    x = torch.randn(8, 256, 256)
    KERNEL_CALLS[name](x)
    assert lets_another_thread_run(lambda: KERNEL_CALLS[name](x))


def test_a_call_that_keeps_the_gil_would_be_noticed():
    assert not lets_another_thread_run(lambda: sum(range(20_000)))


@pytest.mark.slow
def test_workers_forked_after_the_thread_pool_has_run():
    """In a new process: once a test has started autograd's own threads, it refuses a child."""
    script = "import test_concurrency; test_concurrency.check_forked_workers()"
    run(sys.executable, "-c", script, PYTHONPATH=os.pathsep.join(sys.path))


def check_forked_workers():
    seeds = range(8)
    with threads(2):
        expected = [every_result(seed) for seed in seeds]
        loader = torch.utils.data.DataLoader(
            seeds,
            batch_size=None,
            collate_fn=lambda seed: [result.numpy() for result in every_result(seed)],
            num_workers=2,
            multiprocessing_context="fork",
            timeout=300,
        )
        for arrays, in_parent in zip(loader, expected, strict=True):
            assert_same_bits([torch.from_numpy(array) for array in arrays], in_parent)


# A child that hangs is ended by its alarm.
FORKING = """
import os, signal, torch

def in_a_child(work):
    if (child := os.fork()) == 0:
        signal.alarm(60)
        work()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0

def normalize():
    from torch_normops import functional
    for rows in (200, 20_000):
        assert abs(functional.normalize(x[:rows])[-1, -1].item() - 0.1) < 1e-6

torch.set_num_threads(2)
x = torch.ones(20_000, 100).mul_(3)  # on both threads
"""
IMPORTED_BEFORE = """
from torch_normops import functional

def work():
    assert len(os.listdir("/proc/self/task")) == 1
    normalize()
    assert len(os.listdir("/proc/self/task")) > 1
    y = x.clone().requires_grad_()
    functional.softmax(y.T, 0).amax(1).sum().backward()  # with ATen's own loops in between
    assert torch.get_num_threads() == 2

in_a_child(lambda: (work(), in_a_child(work)))
normalize()
"""
IMPORTED_AFTER = "in_a_child(lambda: (normalize(), in_a_child(normalize)))"


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="counts Linux's threads")
@pytest.mark.parametrize("script", [IMPORTED_BEFORE, IMPORTED_AFTER], ids=["before", "after"])
def test_ops_return_in_a_forked_child_whenever_the_package_is_imported(script):
    run(sys.executable, "-c", FORKING + script)


def run_every_walk():
    for seed in range(len(WALKS)):
        every_result(seed)
    for shape in [(2, 32, 3), (2, 32, 7), (2, 32, 300)]:
        x = torch.randn(shape)
        for source in (x, x.double(), x.bfloat16(), x.mT.contiguous().mT):
            with_gradients(lambda x: ops.group_norm(x, 2, activation="gelu")[0], [source], source)


def run_every_walk_on_a_small_stack():
    threading.stack_size(96 << 10)  # musl gives a thread 128 KB, and the caller needs some
    with ThreadPoolExecutor(1) as pool:
        pool.submit(run_every_walk).result()
    os._exit(0)  # torch 2.12 can abort at exit after any backward pass in another thread


def test_a_thread_with_a_small_stack():
    script = "import test_concurrency; test_concurrency.run_every_walk_on_a_small_stack()"
    run(sys.executable, "-c", script, PYTHONPATH=f"{ROOT}:{ROOT / 'tests'}")
