"""When a class's list of boxes must end, with `pool_bins`.

Pooling goes on while one more box is likelier than not. A model that is 80% sure of that at every
step, or that has begun to repeat itself, would write boxes until the length limit.
Shapes: R rows, L tokens, V columns of the grammar, n boxes.
"""

import math

import torch
from torch import Tensor

from .vocabulary import AFTER_BOX, BINS

LEAST_PROBABILITY = 0.1  # that the model gives to a list going on for as long as it has
SAME_BOX = 0.5  # IoU
REPEATS = 2  # one repeat is common in a crowd, and good boxes follow it


def forbidden_columns(
    state: Tensor, columns: Tensor, chances: Tensor, written: Tensor, count: int
) -> Tensor:
    """[R, V], for V = `count`. Each row has `written` [R] of its `columns` and `chances` [R, L].
    Where a list must end, what may follow is the end or a name that has not come yet."""
    steps_back = torch.arange(4 * math.ceil(columns.shape[1] / 4), device=columns.device)
    newest_first = (written[:, None] - 1 - steps_back).clamp(min=0)
    tokens = columns.gather(1, newest_first)
    boxes = tokens.unflatten(1, (-1, 4)).flip(2).float()  # [R, n, 4]
    in_the_list = ((tokens >= BINS).cumsum(1) == 0)[:, 3::4]  # [R, n]: since the last name

    went_on = chances.gather(1, newest_first[:, 3::4])  # the probability that each box would come
    is_unlikely = torch.where(in_the_list, went_on, 1).log().sum(1) < math.log(LEAST_PROBABILITY)
    copies = in_the_list & (iou(boxes[:, :1], boxes) > SAME_BOX)  # the newest box is one of them
    must_end = (state == AFTER_BOX) & (is_unlikely | (copies.sum(1) > REPEATS))

    used = must_end.new_zeros(len(state), count).scatter_(1, tokens, True)
    used[:, :BINS].fill_(True)
    return used & must_end[:, None]


def iou(boxes: Tensor, others: Tensor) -> Tensor:
    """Of boxes in bins, each of which covers its last bin too."""

    def area(near: Tensor, far: Tensor) -> Tensor:
        sides = (far - near + 1).clamp(min=0)
        return sides[..., 0] * sides[..., 1]

    (near, far), (others_near, others_far) = boxes.split(2, -1), others.split(2, -1)
    both = area(near.maximum(others_near), far.minimum(others_far))
    return both / (area(near, far) + area(others_near, others_far) - both)
