"""The vision tower and the encoder as CUDA graphs, in training.

They hold most of a step's kernels, and a fast GPU runs those sooner than Python can launch them.
Their shapes are the same in every full micro-batch, which the decoder's are not.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from decode.cuda import Recorder
from fast.layers import Part, Runner


def conditions(module: nn.Module, x: Tensor) -> list[Any]:
    """What a graph takes as fixed. Under any other conditions, the part runs without it."""
    weights = [(each.data_ptr(), each.requires_grad) for each in module.parameters()]
    modes = [each.training for each in module.modules()]
    precision = torch.is_autocast_enabled(x.device.type), torch.get_autocast_dtype(x.device.type)
    return [x.shape, x.dtype, x.requires_grad, torch.is_grad_enabled(), precision, weights, modes]


class Graphs:
    """The forward and the backward pass of a function of one tensor."""

    def __init__(self, module: nn.Module, function: Callable[[Tensor], Any], x: Tensor) -> None:
        self.conditions = conditions(module, x)
        self.input = x.detach().clone().requires_grad_(x.requires_grad)
        sources = [each for each in (self.input, *module.parameters()) if each.requires_grad]
        recorder = Recorder(x.device)
        torch.cuda.empty_cache()  # the graphs' memory is apart from the rest

        # With autocast's cache, a graph could read weights that were cast once, before it.
        device = x.device.type
        with torch.autocast(device, enabled=torch.is_autocast_enabled(device), cache_enabled=False):
            self.forward, result = recorder.record(lambda: function(self.input))
        self.result_type, self.output = type(result), result[0].detach()
        self.output_gradient = torch.empty_like(self.output)

        def backward() -> Any:
            return torch.autograd.grad(result[0], sources, self.output_gradient, allow_unused=True)

        with torch.autocast(device, enabled=False):
            self.backward, gradients = recorder.record(backward)
        used = [pair for pair in zip(sources, gradients, strict=True) if pair[1] is not None]
        self.weights = [source for source, _ in used if source is not self.input]
        self.gradients = [gradient for _, gradient in used]
        self.awaits_backward = False  # if so, its memory holds a pass's activations


class Replay(torch.autograd.Function):
    """It hands out copies, since the next replay overwrites a graph's own tensors."""

    @staticmethod
    def forward(ctx: Any, graphs: Graphs, x: Tensor, *_weights: Tensor) -> Tensor:
        ctx.graphs = graphs
        graphs.input.detach().copy_(x)
        graphs.forward.replay()
        graphs.awaits_backward = True
        return graphs.output.clone()

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> Any:
        graphs, ctx.graphs = ctx.graphs, None
        if graphs is None:
            raise RuntimeError("a CUDA graph has one backward pass; for a second, give --no-fast")
        graphs.output_gradient.copy_(output_gradients[0])
        graphs.backward.replay()
        graphs.awaits_backward = False
        gradients = torch._foreach_mul(graphs.gradients, 1)
        if graphs.input.requires_grad:
            return None, *gradients
        return None, None, *gradients


class Replays:
    """A network's graphs, by the name of their part."""

    def __init__(self) -> None:
        self.graphs: dict[str, Graphs] = {}
        self.is_recording = False

    @contextmanager
    def recording(self) -> Iterator[None]:
        self.is_recording = True
        yield
        self.is_recording = False

    def run(self, name: str, part: Part, florence: Any, run: Runner, x: Tensor) -> Any:
        """`part(florence, run, x)`, from its graphs where they serve."""
        module = florence.get_submodule(name)
        if self.is_recording and any(each.requires_grad for each in module.parameters()):
            self.graphs[name] = Graphs(module, lambda x: part(florence, run, x), x)

        graphs = self.graphs.get(name)
        if not graphs or graphs.awaits_backward or graphs.conditions != conditions(module, x):
            return part(florence, run, x)
        return graphs.result_type(Replay.apply(graphs, x, *graphs.weights))
