"""Refines a box's edges, and estimates its IoU, from its four coordinate distributions.

The probability of one bin in 1,000 is a poor score, since it is low even for a good box. The score
uses each distribution's spread, relative to the box's size. Shapes: n boxes, Q quantiles.
"""

import numpy as np

QUANTILES = 64  # evenly spaced quantiles summarize each distribution
BLUR = 0.1  # width of the Gaussian window around the chosen bin, as a fraction of the box's side
OUTWARD = np.array([-1, -1, 1, 1])[:, None]


def sides(bins: np.ndarray) -> np.ndarray:
    """[n, 4] -> [n, 4, 1]: for each edge, the box's extent across it."""
    return np.tile(bins[:, 2:] - bins[:, :2] + 1, 2)[..., None]


def refine(bins: np.ndarray, quantiles: np.ndarray) -> np.ndarray:
    """Each chosen bin [n, 4] -> the mean of its distribution [n, 4, Q] around it."""
    offsets = quantiles - bins[..., None]
    weights = np.exp(-0.5 * (offsets / (BLUR * sides(bins))) ** 2)
    refined = bins + (weights * offsets).sum(2) / (weights.sum(2) + 1e-3)
    refined[:, 2:] = np.maximum(refined[:, 2:], refined[:, :2])
    return refined


def expected_iou(bins: np.ndarray, quantiles: np.ndarray) -> np.ndarray:
    """The product over the four edges of the mean IoU if only that edge were wrong. Quantiles more
    than a box side away are ignored, since they belong to other objects that could come next."""
    growth = (quantiles - bins[..., None]) * OUTWARD / sides(bins)
    iou = np.where(growth > 0, 1 / (1 + abs(growth)), 1 + growth)
    same_object = abs(growth) <= 1
    return ((iou * same_object).sum(2) / same_object.sum(2).clip(1)).prod(1)
