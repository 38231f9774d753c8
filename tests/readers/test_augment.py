from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import frame_with, random_boxes

from readers.augment import Augmentation, change_pixels
from readers.frames import box_areas
from readers.tiling import with_tiles

SIDE = 200


def painted(frame):
    """Black, with its one object in the channel of its label."""
    pixels = np.zeros((SIDE, SIDE, 3), dtype=np.uint8)
    x1, y1, x2, y2 = (frame.boxes[0] * SIDE / (frame.size * 2)).round().astype(int)
    pixels[y1:y2, x1:x2, frame.labels[0]] = 255
    return pixels


def augmented(seed, views=("aerial", "aerial"), **settings):
    """The first frame's variant, its pixels, and those that it began with."""
    rng, frames = np.random.default_rng(seed), []
    for label, view in enumerate(views):
        boxes = random_boxes(rng, 1, (SIDE, SIDE), (0.2, 0.4)).round() * [2, 3, 2, 3]
        frames.append(frame_with(boxes, [label], (2 * SIDE, 3 * SIDE), label, view=view))
    augmentation = Augmentation(frames, SimpleNamespace(size=SIDE, load=painted), **settings)
    variants = augmentation.draw([seed], frames[:1])
    pixels = torch.from_numpy(painted(frames[0]))[None]
    changes = augmentation.apply(variants, pixels)
    return variants[0], change_pixels(pixels, changes)[0].numpy(), painted(frames[0])


@pytest.mark.parametrize("mosaic", [0, 1])
@pytest.mark.parametrize("seed", range(20))
def test_boxes_stay_on_their_objects(seed, mosaic):
    variant, pixels, _ = augmented(seed, mosaic=mosaic, flip=0.5, zoom=0.5)
    assert len(variant.pieces) == 4 * mosaic
    for label in range(2):
        objects = pixels[..., label] - pixels[..., 2] > 127
        boxes = SIDE * variant.boxes[variant.labels == label]
        for box in boxes:
            x1, y1, x2, y2 = (box + [1.5, 1.5, -1.5, -1.5]).round().astype(int)
            assert objects[y1:y2, x1:x2].all()
        if len(variant.boxes) == max(1, len(variant.pieces)):  # none was cut too much to be taught
            assert objects.sum() == pytest.approx(box_areas(boxes).sum(), rel=0.1)


def test_mosaics_add_objects_and_keep_to_their_view():
    views = "aerial", "aerial", "ground"
    labels = np.concatenate([augmented(seed, views, mosaic=1)[0].labels for seed in range(20)])
    assert set(labels) == {0, 1} and 3 * 20 < len(labels) <= 4 * 20


def test_a_flip_alone_is_a_mirror_image():
    _, pixels, before = augmented(0, flip=1)
    assert pixels == pytest.approx(before[:, ::-1], abs=0.01)


@pytest.mark.parametrize("seed", range(10))
def test_a_mosaic_that_a_target_cannot_hold_is_not_made(seed):
    variant, pixels, before = augmented(seed, mosaic=1, max_length=8)
    assert not variant.pieces and len(variant.boxes) == 1 and pixels == pytest.approx(before, abs=0.01)


@pytest.mark.parametrize("seed", range(10))
def test_a_close_up_is_never_taught_as_background(seed):
    frame = frame_with([[0, 0, SIDE, SIDE]], [0], (SIDE, SIDE))
    (variant,) = Augmentation([frame], SimpleNamespace(size=SIDE), mosaic=1).draw([seed], [frame])
    assert len(variant.boxes) == 4 and box_areas(variant.boxes).sum() == pytest.approx(1)
    assert all(len(tile.boxes) == 1 for tile in with_tiles([frame], 2 + seed))
