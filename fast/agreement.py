"""Whether two ways to run a training pass give the same losses and gradients."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from decode.fast_path import Disagreement, check_close
from model import Batch, CrossVL, weighted_loss

LOSS_SCALE = 256.0  # keeps fp16 gradients from vanishing, and is far from overflowing
TOLERANCE = 1e-3  # of the losses and of the whole gradient, relative to their norm
PARAMETER_TOLERANCE = 1e-2  # of one parameter's gradient


class Pass(NamedTuple):
    losses: Tensor  # every value of every term
    gradients: dict[str, Tensor]  # of each trained parameter that the losses depend on


def forward(net: CrossVL, batch: Batch, dtype: torch.dtype) -> dict[str, Tensor]:
    torch.manual_seed(0)  # a fork may draw random numbers in eval mode too
    with torch.autocast(net.florence.device.type, dtype, enabled=dtype != torch.float32):
        return net(batch)


def backward(net: CrossVL, batch: Batch, out: dict[str, Tensor]) -> Pass:
    """The net's own `.grad` stays as it is."""
    weights = net.config.loss_weights
    loss, terms = weighted_loss(out, weights, sum(batch.lengths), len(batch.lengths))
    trained = {name: each for name, each in net.named_parameters() if each.requires_grad}
    found: Any = torch.autograd.grad(loss * LOSS_SCALE, list(trained.values()), allow_unused=True)
    gradients = {name: each for name, each in zip(trained, found, strict=True) if each is not None}
    return Pass(torch.cat([out[name].detach().flatten() for name in terms]), gradients)


def run_pass(net: CrossVL, batch: Batch, dtype: torch.dtype) -> Pass:
    return backward(net, batch, forward(net, batch, dtype))


def compare(ours: Pass, plain: Pass, exact: Pass, dtype: torch.dtype) -> None:
    """`exact` is the plain pass in fp32. As in `check_close`, ours may be three times as far from
    it as the plain pass in `dtype` is."""
    check_close("the losses", ours.losses, plain.losses, exact.losses, TOLERANCE)
    unmatched = sorted(ours.gradients.keys() ^ exact.gradients.keys())
    if unmatched:
        raise Disagreement(f"only one of the two would train {unmatched[0]}")

    def distances(other: Pass) -> Tensor:
        pairs = exact.gradients.items()
        return torch.stack([(other.gradients[name] - each).norm() for name, each in pairs])

    sizes = torch.stack([each.norm() for each in exact.gradients.values()])
    errors, rounding = distances(ours), distances(plain)
    if not rounding.isfinite().all():
        return  # the plain pass overflows, as early steps in fp16 may

    # A gradient that should be 0, such as that of a key's bias, is all rounding.
    noise = 8 * torch.finfo(dtype).eps * sizes.norm()
    agrees = errors <= 3 * rounding + PARAMETER_TOLERANCE * sizes + noise
    for name, its_agrees in zip(exact.gradients, agrees.tolist(), strict=True):
        if not its_agrees:
            raise Disagreement(f"the gradient of {name} would differ")
    if errors.norm() > 3 * rounding.norm() + TOLERANCE * sizes.norm():
        raise Disagreement(f"the gradient would be off by {errors.norm() / sizes.norm():.1%}")
