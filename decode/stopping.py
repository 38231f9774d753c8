"""The stopping rule for `pool_bins`, which ends a class's list of boxes.

Pooling continues while one more box is likelier than not. Without this rule, a model that is 80%
sure at every step, or that repeats itself, would write boxes until the length limit.
Shapes: R rows, L tokens, V columns of the grammar, n boxes.
"""

import math

import torch
from torch import Tensor

from .vocabulary import AFTER_BOX, BINS

MIN_PROBABILITY = 0.1  # a list ends once the probability of its length falls below this
SAME_BOX = 0.5  # IoU
REPEATS = 2  # one repeat is common in a crowd, and good boxes follow it


def forbidden_columns(
    state: Tensor, columns: Tensor, chances: Tensor, written: Tensor, count: int
) -> Tensor:
    """A mask [R, V], where V is `count`. Each row has `written` [R] of its `columns` and `chances`
    [R, L]. Where a list must end, only </s> or a class name that is still unused may follow."""
    steps_back = torch.arange(4 * math.ceil(columns.shape[1] / 4), device=columns.device)
    newest_first = (written[:, None] - 1 - steps_back).clamp(min=0)
    tokens = columns.gather(1, newest_first)
    boxes = tokens.unflatten(1, (-1, 4)).flip(2).float()  # [R, n, 4]
    in_the_list = ((tokens >= BINS).cumsum(1) == 0)[:, 3::4]  # [R, n]: since the last name

    continued = chances.gather(1, newest_first[:, 3::4])  # the probability that each box would come
    is_unlikely = torch.where(in_the_list, continued, 1).log().sum(1) < math.log(MIN_PROBABILITY)
    copies = in_the_list & (iou(boxes[:, :1], boxes) > SAME_BOX)  # the newest box is one of them
    must_end = (state == AFTER_BOX) & (is_unlikely | (copies.sum(1) > REPEATS))

    used = must_end.new_zeros(len(state), count).scatter_(1, tokens, True)
    used[:, :BINS].fill_(True)
    return used & must_end[:, None]


def iou(boxes: Tensor, others: Tensor) -> Tensor:
    """The IoU of boxes whose coordinates are bins. A box includes its last bin."""

    def area(near: Tensor, far: Tensor) -> Tensor:
        sides = (far - near + 1).clamp(min=0)
        return sides[..., 0] * sides[..., 1]

    (near, far), (others_near, others_far) = boxes.split(2, -1), others.split(2, -1)
    both = area(near.maximum(others_near), far.minimum(others_far))
    return both / (area(near, far) + area(others_near, others_far) - both)
