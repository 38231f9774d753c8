import numpy as np
import pytest
import supervision as sv
from helpers import frame_with, random_boxes
from PIL import Image

from evaluate import coco_map
from reporting import bootstrap, comparison, pictures
from reporting.errors import Matches
from reporting.explain import ERRORS

CLASSES = ["car", "person"]


def found(boxes, labels, scores):
    return sv.Detections(np.array(boxes, float).reshape(-1, 4), None, np.array(scores, float), np.array(labels, int))


def square(x, shift=0):
    return [x + shift, 0, x + shift + 40, 40]


@pytest.fixture
def one_of_each():
    frame = frame_with([square(x) for x in range(0, 500, 100)], [0, 0, 0, 0, 1])
    guesses = [
        (square(0), 0, 0.9),  # correct
        (square(0, 2), 0, 0.3),  # a duplicate
        (square(100), 1, 0.8),  # of another class
        (square(200, 20), 0, 0.7),  # an IoU of a third
        (square(300, 20), 1, 0.2),  # both, so that its object is missed
        (square(550), 0, 0.95),  # on nothing
        (square(400), 1, 0.6),  # correct
    ]
    return Matches([frame], [found(*zip(*guesses, strict=True))], CLASSES)


def test_each_kind_of_error_is_counted_and_priced(one_of_each):
    tide = one_of_each.evaluation().tide_errors()
    assert tide["counts"] == dict.fromkeys(ERRORS, 1)
    car, person = 26 / 101 / 2, 1 / 2  # a quarter of the cars, at a precision of a half
    expected = {
        "classification": (51 / 101 * 2 / 3 + 1) / 2,
        "localization": (51 / 101 * 2 / 3 + person) / 2,
        "both": (car + person) / 2,
        "duplicate": (car + person) / 2,
        "background": (26 / 101 + person) / 2,
        "missed": (34 / 101 / 2 + person) / 2,
    }
    assert tide["ap_base"] == pytest.approx((car + person) / 2)
    assert {name: tide["ap_base"] + tide["delta_ap"][key] for key, (name, _) in ERRORS.items()} == pytest.approx(
        expected
    )


def test_the_best_threshold_and_its_confusion(one_of_each):
    assert one_of_each.best_threshold() == 0.6
    assert one_of_each.at(0.6) == {"threshold": 0.6, "precision": 40, "recall": 40, "f1": 40}
    assert one_of_each.at(1) == {"threshold": 1, "precision": None, "recall": 0, "f1": 0}
    assert one_of_each.evaluation().confusion_matrix(min_score=0.6)["matrix"].tolist() == [
        [1, 1, 2],
        [0, 1, 0],
        [2, 0, 0],
    ]


def simulate(rng, clips, frames_in_a_clip, noises, boxes=4):
    """Frames, and a detector's boxes for each noise. Each clip is harder for one or the other."""
    frames, detectors = [], [[] for _ in noises]
    for _ in range(clips):
        hardness = rng.lognormal(0, 0.4, len(noises))
        for _ in range(frames_in_a_clip):
            true, labels = random_boxes(rng, boxes, (640, 480), (0.1, 0.3)), rng.integers(2, size=boxes)
            frames.append(frame_with(true, labels))
            for detections, noise in zip(detectors, hardness * noises, strict=True):
                guessed = np.where(rng.random(boxes) < 0.1, 1 - labels, labels)
                detections.append(found(true + rng.normal(0, noise, true.shape), guessed, rng.random(boxes).round(1)))
    return frames, detectors


@pytest.mark.parametrize("seed", range(6))
def test_hotcoco_and_the_analyses_give_the_figures_of_pycocotools(seed):
    rng = np.random.default_rng(seed)
    frames, (detections,) = simulate(rng, 3, 2, [12], boxes=[3, 30, 260][seed % 3])
    frames.append(frame_with([], []))
    detections.append(detections[0])
    detections[1] = found([], [], [])
    for frame in frames:
        frame.crowd, frame.difficult = rng.random((2, len(frame.boxes))) < 0.1
        frame.ignored = np.array([[0.0, 0, 150, 150]])
    for kind in ("paper", "scored"):
        of_record = coco_map(frames, detections, CLASSES, kind, "pycocotools")
        assert coco_map(frames, detections, CLASSES, kind) == of_record
    matches = Matches(frames, detections, CLASSES)
    evaluation = matches.evaluation()
    assert 100 * evaluation.tide_errors()["ap_base"] == pytest.approx(of_record["mAP50"])
    assert 100 * evaluation.eval["precision"].mean() == pytest.approx(of_record["mAP50"])
    matrix = evaluation.confusion_matrix(max_det=1000)["matrix"]
    assert (matrix[:-1].sum(), matrix[:, :-1].sum()) == (len(matches.true), len(matches.detected))

    weights = np.array([[1] * 7, [0, 1, 1, 0, 1, 1, 1]], dtype=float)
    for row, value in zip(weights, bootstrap.weighted_maps(frames, detections, 2, weights), strict=True):
        kept = np.flatnonzero(row)
        expected = coco_map([frames[i] for i in kept], [detections[i] for i in kept], CLASSES, "paper", "pycocotools")
        assert value == pytest.approx(expected["mAP"])


@pytest.mark.parametrize("clips, frames_in_a_clip", [(40, 1), (12, 6)])
def test_the_interval_covers_the_true_gain(clips, frames_in_a_clip):
    def gains(frames, detectors, weights):
        ours, theirs = (bootstrap.weighted_maps(frames, detections, 2, weights) for detections in detectors)
        return ours - theirs

    rng, noises = np.random.default_rng(0), [5, 7]
    (true_gain,) = gains(*simulate(rng, 5000, 1, noises), np.ones((1, 5000)))
    weights = bootstrap.draw_weights(np.arange(clips).repeat(frames_in_a_clip), draws=50)
    intervals = [
        bootstrap.interval(gains(*simulate(rng, clips, frames_in_a_clip, noises), weights), clips) for _ in range(100)
    ]
    assert np.mean([low <= true_gain <= high for low, high in intervals]) >= 0.88
    lows, highs = np.transpose(intervals)  # and it is no wider than the gain's real spread needs
    assert np.mean(highs - lows) / (2 * 1.96 * np.std((lows + highs) / 2)) == pytest.approx(1.05, abs=0.2)


def test_a_correct_box_is_drawn_over_a_wrong_one_and_both_are_named(tmp_path):
    Image.new("RGB", (360, 360)).save(tmp_path / "a.png")
    frame = frame_with([[50, 50, 90, 90]], [0], (360, 360), path=tmp_path / "a.png")
    found_twice = found([[50, 50, 90, 90]] * 2, [0, 1], [0.5, 0.9])
    comparison.save({"": Matches([frame], [found_twice], CLASSES)}, [0], 0, tmp_path / "b")
    picture = Image.open(tmp_path / "b.png").crop((369, 22, 729, 382))
    assert {picture.getpixel((50, y)) for y in range(51, 90)} == {(0, 255, 0)}
    assert (picture.getpixel((50, 45)), picture.getpixel((50, 98))) == ((255, 99, 71), (0, 255, 0))  # both names


def test_a_crowded_frame_is_zoomed_in_where_its_errors_are(tmp_path):
    Image.new("RGB", (2000, 2000)).save(tmp_path / "a.png")
    boxes = [[x, y, x + 20, y + 20] for x in range(0, 150, 30) for y in range(0, 150, 30)] + [[1900, 1900, 1920, 1920]]
    frame = frame_with(boxes, [0] * 26, (2000, 2000), path=tmp_path / "a.png")
    comparison.save({"": Matches([frame], [found(boxes[:-1], [0] * 25, [0.9] * 25)], CLASSES)}, [0], 0, tmp_path / "b")
    assert (np.asarray(Image.open(tmp_path / "b.png"))[:380] == (255, 255, 0)).all(2).any()


def test_with_no_correct_box_the_best_threshold_hides_none():
    wrong = found([square(50)] * 2, [1, 1], [0.5, 0.9])
    assert Matches([frame_with([square(50)], [0])], [wrong], CLASSES).best_threshold() == 0.5


def test_a_box_that_fills_the_frame_has_room_for_two_names():
    boxes = [(np.array([0, 0, 99, 99]), "car", colour) for colour in ("yellow", "red")]
    picture = pictures.annotate(Image.new("RGB", (100, 100)), boxes)
    assert (picture.getpixel((4, 2)), picture.getpixel((4, 88))) == ((255, 255, 0), (255, 0, 0))


def test_a_name_moves_left_of_its_neighbours():
    corners = [[80.3, 48.7, 107.9, 70], [27.7, 38, 48.3, 55.7], [48.3, 31.8, 67.3, 56.7]]
    boxes = list(zip(np.array(corners), ["car 0.90", "person 0.83", "van 0.78"], ["red", "lime", "blue"], strict=True))
    picture = np.asarray(pictures.annotate(Image.new("RGB", (128, 128)), boxes))
    assert (picture[:, :20] == (0, 255, 0)).all(2).any()
