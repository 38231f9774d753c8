import numpy as np
import pytest
import supervision as sv
from helpers import frame_with, random_boxes
from PIL import Image

from data import find_pairs
from decode import tiles
from decode.vocabulary import from_bins
from evaluate import coco_map, nms
from model import to_bins
from readers.images import FrameCache
from readers.tiling import with_tiles

SIZE = (3840, 2160)


def busy_frame(seed):
    rng = np.random.default_rng(seed)
    boxes = np.vstack([random_boxes(rng, 330, SIZE, (0.008, 0.025)), random_boxes(rng, 6, SIZE, (0.15, 0.6))])
    return frame_with(boxes, [*np.arange(330) % 4, 4, 4, 5, 5, 6, 6], SIZE)


def perfect(part):
    """Finds what it was taught, cut boxes too, in bins and within the decoder's 250."""
    largest = np.argsort(-sv.Detections(part.boxes).box_area)[:250]
    boxes = from_bins(to_bins(part.boxes[largest], part.size), part.size)
    return sv.Detections(boxes, None, np.ones(len(boxes)), part.labels[largest])


@pytest.mark.parametrize("n", [2, 3, 4])
@pytest.mark.parametrize("seed", range(3))
def test_a_perfect_detector_loses_and_doubles_nothing_at_the_cuts(n, seed):
    frame = busy_frame(seed)
    parts = [perfect(part) for part in with_tiles([frame], n)]
    merged = nms(tiles.join(parts, SIZE, n), 0.5, by_confidence=True)
    assert len(merged) == len(nms(sv.Detections(frame.boxes, class_id=frame.labels), 0.5))
    assert coco_map([frame], [merged], list("abcdefg"), "paper")["mAP"] >= 95


def test_tiles_pair_as_their_frames_do():
    frames = [
        frame_with([1, 1, 9, 9], [0], view=view, pair_key=pair_key)
        for view in ("ground", "aerial")
        for pair_key in "ab"
    ]
    parts = with_tiles(frames, 2)
    pairs = [(parts[ground], parts[aerial]) for ground, aerial in find_pairs(parts)]
    assert len(parts) == 20 and len(pairs) == 10 and all(ground.crop == aerial.crop for ground, aerial in pairs)


def test_a_tiles_pixels_lie_under_its_boxes(tmp_path):
    image = Image.new("RGB", (1280, 960))  # twice its declared size
    image.paste("white", (800, 600, 1000, 700))
    image.save(tmp_path / "a.png")
    for part in with_tiles([frame_with([400, 300, 500, 350], [0], path=tmp_path / "a.png")], 2)[::4]:
        bright = Image.fromarray(FrameCache(200, enabled=False).load(part)[..., 0] > 127)
        assert bright.getbbox() == pytest.approx(part.boxes[0] * 200 / np.tile(part.size, 2), abs=1)
