"""The compiled paths on a CPU. Each function is one whole graph, or it would fail to compile.

One test uses the real compiler. The rest trace the same graphs, and run them without it.
"""

import re

import numpy as np
import pytest
import torch
from forked import two_ranks
from helpers import (
    CLASSES,
    QUICK,
    batches_of,
    fast_detector,
    finish,
    generate,
    gradients,
    make_net,
    net_of,
    random_examples,
    relative_error,
    run_step,
    steps_of,
    tokens_of,
    train,
    weights_of,
)
from torch._dynamo.utils import counters

import demo
from config import Config
from fast import agreement
from fast.packing import Shapes
from fast.training import FastTraining
from model import Batch
from runtime.run_folder import Run


@pytest.fixture
def tracer(compiler, monkeypatch):
    monkeypatch.setattr(compiler, "BACKEND", "aot_eager")
    return compiler


def graphs():
    return counters["stats"]["unique_graphs"]


def test_the_compiler_gives_the_eager_losses_and_gradients(compiler, monkeypatch):
    monkeypatch.setattr("torch._inductor.config.cpp.vec_isa_ok", False)  # scalar C++ builds much sooner
    torch.manual_seed(0)
    florence, processor = demo.make_tiny(CLASSES, 64)
    net = net_of(florence, processor, method="cpa")
    fast = FastTraining(net)
    start = graphs()
    for seed, counts in enumerate([[3, 0, 6], [1, 1, 2]]):
        batch = Batch.of(*random_examples(processor, counts, seed))
        fast.shapes = Shapes(3, 40, (64,))
        ours, plain = agreement.run_pass(net, batch, torch.float32), fast.plain_pass(batch, torch.float32)
        torch.testing.assert_close(ours.losses, plain.losses, atol=1e-4, rtol=1e-4)
        assert (
            relative_error(*(torch.cat([each.flatten() for each in side.gradients.values()]) for side in (ours, plain)))
            < 1e-4
        )
        # The patches, two kinds of block, the projector, the encoder, the decoder, the loss and CPA.
        assert graphs() - start == 8


def test_a_compiled_encoder_serves_every_full_batch_and_gives_the_plain_tokens(tracer, trained):
    detector, start = fast_detector(*trained[:2], compile=True), graphs()
    plain = generate(fast_detector(*trained[:2], fast=False), trained[2])
    assert tokens_of(generate(detector, trained[2], 4)) == tokens_of(plain) and not tracer.failures
    assert graphs() - start == 2 + 2 * 2 + 1  # each stage's patches and blocks, and the encoder


def test_fixed_shapes_take_the_same_step_with_lora_checkpointing_and_a_short_batch(tracer):
    results = []
    for shapes in (None, Shapes(2, 60, (64, 128))):
        net, processor = make_net(lora=True, checkpointing=True)
        net.fast.shapes = shapes
        out = run_step(net, batches_of(*random_examples(processor, [3, 0, 9, 12, 4]), 2), Config(lr=0))
        results.append(gradients(net) | out)
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-3)


def test_the_strong_recipe_compiles_too(tracer, scenes, tmp_path):
    flags = ["--recipe", "strong", "--epochs", 1, "--method", "baseline", "--freeze", "vision"]
    for name, flag in (("traced", "--compile"), ("eager", "--no-compile")):
        train(scenes, tmp_path / name, *flags, flag)
    traced, eager = ([line.get("loss", 0) for line in steps_of(tmp_path / name)] for name in ("traced", "eager"))
    assert traced == pytest.approx(eager, rel=1e-3) and not tracer.failures


def test_under_autocast_no_product_is_in_fp32_and_no_loop_grows_with_the_batch(compiler, monkeypatch):
    products, sizes = set(), []

    def backend(graph, _):
        sizes[-1].append(len(graph.graph.nodes))
        for node in graph.graph.nodes:
            is_product = re.search("linear|matmul|conv|attention|einsum|mm", str(node.target))
            if is_product and node.op.startswith("call"):
                products.add(node.meta["example_value"].dtype)
        return graph

    monkeypatch.setattr(compiler, "BACKEND", backend)
    for images in (2, 5):
        sizes.append([])
        torch.compiler.reset()
        net, processor = make_net(dropout=0.1)
        net.fast.shapes = Shapes(images, 40, (64,))
        with torch.autocast("cpu", torch.bfloat16):
            net(Batch.of(*random_examples(processor, [2] * images, size=32)))
    assert products == {torch.bfloat16} and sizes[0] == sizes[1]


def no_compiler(*_):
    raise RuntimeError("Cannot find a working triton installation.\nEither install it, or do not.")


def miscompiler(graph, _):
    return lambda *inputs: [out * 1.5 if out.is_floating_point() else out for out in graph(*inputs)]


@pytest.mark.parametrize("backend, cause", [(no_compiler, "triton"), (miscompiler, "would be off by")])
def test_a_run_that_cannot_compile_says_so_once_and_is_the_eager_run(
    compiler, scenes, finished_run, tmp_path, monkeypatch, notes, backend, cause
):
    monkeypatch.setattr(compiler, "BACKEND", backend)
    train(scenes, tmp_path, "--epochs", 4, "--compile")
    training, detection = notes()
    assert "training goes on without torch.compile" in training and "detection goes on without" in detection
    assert cause in training and "\n" not in training
    assert steps_of(tmp_path) == steps_of(finished_run) and Run(tmp_path).result() == Run(finished_run).result()


@pytest.mark.parametrize("backend", [no_compiler, miscompiler])
def test_so_does_detection(compiler, trained, monkeypatch, notes, backend):
    monkeypatch.setattr(compiler, "BACKEND", backend)
    compiled, eager = (generate(fast_detector(*trained[:2], compile), trained[2], 4) for compile in (True, False))
    np.testing.assert_equal(compiled, eager)
    assert len(compiler.failures) == len(notes()) == 1


@pytest.mark.parametrize(
    "device, images, repays", [("cuda", 64, False), ("cuda", 172_100, True), ("cpu", 10**6, False)]
)
def test_only_a_long_job_on_a_gpu_compiles_by_default(compiler, device, images, repays):
    assert compiler.repays(images, torch.device(device)) == repays


def test_two_compiled_processes_make_the_eager_run(scenes, tmp_path):
    (tmp_path / "traced.py").write_text(
        "import sys; sys.path.insert(0, '.')\n"
        "import train, fast.compiling as compiling\n"
        "compiling.BACKEND = 'aot_eager'; train.main(); sys.exit(len(compiling.failures))"
    )
    flags = ["--method", "cpa", "--single-path", "--epochs", 2, "--keep", 1, "--eps", 1e-3, "--eval-batch-size", 2]
    flags += ["--batch-size", 2, "--accumulation", 2]  # 18 images, so an epoch's last micro-batches are short
    two = two_ranks(tmp_path / "traced.py", *QUICK, "--data", scenes, "--out", tmp_path / "two", "--compile", *flags)
    train(scenes, tmp_path / "one", *flags)
    list(map(finish, two))
    torch.testing.assert_close(weights_of(tmp_path / "two", 2), weights_of(tmp_path / "one", 2), atol=1e-5, rtol=1e-3)
