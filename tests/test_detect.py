import json
import os
import re
import shutil
import signal
import sys
import weakref
from unittest.mock import Mock

import av
import numpy as np
import pytest
import supervision as sv
import yaml
from helpers import ROOT, call, refusal, train
from PIL import Image

from data import load_dataset, trained_on
from decode.detector import Detector
from decode.loading import load_florence
from decode.nms import nms
from evaluate import PredictOptions, make_detector
from model import CrossVL
from readers.fingerprint import fingerprint
from readers.media import Media
from reporting import annotated, pictures


@pytest.fixture(scope="module")
def run(scenes, tmp_path_factory):
    """Trained long enough to write boxes, and on tiles."""
    train(scenes, folder := tmp_path_factory.mktemp("run"), "--epochs", 4, "--keep", 1, "--tiles", 2)
    return folder


def detect(run, source, out, *flags):
    call("detect", run, source, "--out", out, *flags)
    return json.loads((out / "detections.json").read_bytes())


def test_detections_are_those_that_were_scored_and_use_tiles_as_trained(run, scenes, tmp_path):
    records = detect(run, scenes / "test/aerial", tmp_path / "all")
    scored = json.loads((run / "epoch-04/scores/test-aerial.predictions.json").read_bytes())
    boxes = [box for record in records for box in record["detections"]]
    assert scored and [box["box"][0] for box in boxes] == pytest.approx([row["bbox"][0] for row in scored], abs=0.01)
    assert Image.open(tmp_path / "all" / records[0]["file"]).size == (128, 128)
    assert make_detector(CrossVL.load(run), PredictOptions()).tiles == 2

    threshold = min(box["score"] for box in boxes) * 1.001
    kept = detect(run, scenes / "test/aerial", tmp_path / "some", "--threshold", threshold)
    assert [box for record in kept for box in record["detections"]] == [
        box for box in boxes if box["score"] >= threshold
    ]


def test_nothing_is_overwritten_and_a_bad_file_stops_nothing(run, scenes, tmp_path, capsys, monkeypatch):
    for name in ("a/1.png", "b/1.png", "b/1.jpg"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.open(scenes / "test/aerial/test_00000.png").resize((300, 200)).save(tmp_path / name)
    for name in ("a/0.png", "a/broken.mp4"):
        (tmp_path / name).write_bytes(b"neither")
    assert "new or empty folder" in refusal(call, "detect", run, tmp_path / "a", "--out", tmp_path / "a")
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        with pytest.raises(SystemExit, match="1"):
            call("detect", run, ".")
    assert re.search("error: a.0.png.*error: a.broken.mp4", capsys.readouterr().err, re.DOTALL)
    first, second = sorted((tmp_path / "detections").iterdir())
    for out in (first, second):
        names = [record["file"] for record in json.loads((out / "detections.json").read_bytes())]
        assert names == ["a/1.png", "b/1.jpg", "b/1.png"] and all((out / name).is_file() for name in names)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_odd_names_and_ctrl_c_lose_no_boxes(run, scenes, tmp_path, monkeypatch):
    (tmp_path / "in/site").mkdir(parents=True)
    (tmp_path / "in/site/detections.json").write_text('{"mine": 1}')
    names = [os.fsdecode(b"caf\xe9.png"), "site/a.png", "x" * 250 + ".png"]
    for name in names:
        shutil.copy(scenes / "test/aerial/test_00000.png", tmp_path / "in" / name)
    assert sorted(record["file"] for record in detect(run, tmp_path / "in", tmp_path / "all")) == names

    real = annotated.save_image
    monkeypatch.setattr(annotated, "save_image", lambda *args: (real(*args), signal.raise_signal(signal.SIGINT)))
    with pytest.raises(SystemExit, match="1"):
        detect(run, tmp_path / "in", tmp_path / "some", "--workers", 0)
    assert len(json.loads((tmp_path / "some/detections.json").read_bytes())) == 1


def test_video(run, scenes, tmp_path):
    (tmp_path / "in").mkdir()
    with sv.VideoSink(str(tmp_path / "in/a.mp4"), sv.VideoInfo(160, 128, 10)) as sink:
        for path in sorted(scenes.glob("train/aerial/*.png")):
            sink.write_frame(sv.pillow_to_cv2(Image.open(path).resize((160, 128))))
    shutil.copy(tmp_path / "in/a.mp4", tmp_path / "in/a.mov")
    records = detect(run, tmp_path / "in", tmp_path / "out")
    assert [(record["file"], record["frame"]) for record in records] == [
        (f, n) for f in ("a.mov", "a.mp4") for n in range(9)
    ]
    for name in ("a.mp4", "a.mov.mp4"):
        info = sv.VideoInfo.from_video_path(str(tmp_path / "out" / name))
        assert (info.width, info.height, info.fps, info.total_frames) == (160, 128, 10, 9)


@pytest.mark.parametrize("name, frames, fails", [("a.avi", 9, False), ("a.avi", 0, True), ("a.mp4", 9, False)])
def test_a_short_video_gets_a_note_and_one_with_no_frames_fails(tmp_path, monkeypatch, capsys, name, frames, fails):
    monkeypatch.setattr(sv, "get_video_frames_generator", lambda *_: np.zeros((frames, 4, 4, 3), np.uint8))
    (tmp_path / name).touch()
    media = Media(tmp_path)
    assert len(list(media.read_video(media.videos[0], expected=12))) == frames and bool(media.failures) == fails
    assert ("9 of the 12 frames" in capsys.readouterr().err) != fails


def test_tiles_keep_to_the_batch_size(run, tmp_path, monkeypatch):
    whole, batches, real = (detect(run, ROOT / "docs/scene.png", tmp_path / "whole"), [], CrossVL.encode)
    monkeypatch.setattr(CrossVL, "encode", lambda self, pixels: (batches.append(len(pixels)), real(self, pixels))[1])
    split = detect(run, ROOT / "docs/scene.png", tmp_path / "split", "--batch-size", 2)
    assert batches == [2, 2, 1]
    assert [box["box"] for box in split[0]["detections"]] == [box["box"] for box in whole[0]["detections"]]


def test_a_model_with_no_class_list_gives_its_own_names(run, scenes, tmp_path):
    folder = shutil.copytree(run / "epoch-04", tmp_path / "model")
    config = json.loads((folder / "config.json").read_bytes())
    del config["crossvl"]
    (folder / "config.json").write_text(json.dumps(config))
    names = [
        box["name"]
        for record in detect(folder, scenes / "test/aerial", tmp_path / "out")
        for box in record["detections"]
    ]
    assert names and set(names) <= {"bus", "car", "person", "truck", "van"}


def test_the_readmes_python(run, scenes, tmp_path, monkeypatch):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)
    shutil.copytree(run, tmp_path / "runs/demo/both-42")
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    monkeypatch.chdir(tmp_path)
    exec(code, scope := {})
    expected = detect(run, "docs/scene.png", tmp_path / "out")[0]["detections"]
    assert expected and scope["detections"].xyxy == pytest.approx(np.array([box["box"] for box in expected]), abs=0.01)


@pytest.mark.parametrize("out", ["photos/new/..", "link", "link/new/.."])
def test_the_inputs_folder_is_refused_however_it_is_spelt(run, tmp_path, out):
    (tmp_path / "photos").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "photos")
    photo = shutil.copy(ROOT / "docs/scene.png", tmp_path / "photos")
    assert "new or empty" in refusal(call, "detect", run, photo, "--out", tmp_path / out)


def test_a_video_that_could_not_be_written_fails_and_keeps_its_boxes(run, tmp_path, monkeypatch, capsys):
    with sv.VideoSink(str(tmp_path / "a.mp4"), sv.VideoInfo(64, 64, 10)) as sink:
        for shade in range(3):
            sink.write_frame(np.full((64, 64, 3), shade, dtype=np.uint8))
    monkeypatch.setattr("av.VideoFrame", Mock(**{"from_ndarray.side_effect": OSError("No space left on device")}))
    with pytest.raises(SystemExit, match="1"):
        detect(run, tmp_path / "a.mp4", tmp_path / "out")
    assert "could not be written" in capsys.readouterr().err
    assert len(json.loads((tmp_path / "out/detections.json").read_bytes())) == 3


def test_large_photos_are_held_few_at_a_time(run, scenes, tmp_path, monkeypatch):
    held, most, real = weakref.WeakValueDictionary(), [], Media.read_image

    def read_image(media, name):
        image = real(media, name)
        held[id(image)] = image
        most.append(len(held))
        return image

    monkeypatch.setattr(Media, "read_image", read_image)
    monkeypatch.setattr("readers.media.PIXELS_AT_ONCE", 128**2)
    assert len(detect(run, scenes / "train", tmp_path / "out", "--workers", 16, "--batch-size", 4)) == 18
    assert max(most) <= 2  # one being read, and one being drawn on


@pytest.mark.parametrize(
    "names", [("кот", "пёс"), ("Ωμ", "Δλ"), ("車", "人"), ("बस", "घर"), ("\U0010fffd", "\U0010fffc")]
)
def test_names_in_any_script_are_drawn_so_that_they_differ(names):
    found = sv.Detections(np.array([[5.0, 30, 90, 60]]), class_id=np.array([0]))
    boxes = (pictures.boxes_of(found, [name]) for name in names)
    first, second = (np.asarray(pictures.annotate(Image.new("RGB", (200, 80)), each)) for each in boxes)
    assert (first != second).any()


def test_from_pretrained_gives_the_commands_boxes_and_the_constructor_keeps_the_tiles(run, scenes, tmp_path):
    paths = sorted(scenes.glob("test/aerial/*.png"))
    records = detect(run, scenes / "test/aerial", tmp_path, "--no-pictures")
    assert [path.name for path in tmp_path.iterdir()] == ["detections.json"]
    final = Detector.from_pretrained(run)([paths[0], str(paths[1]), Image.open(paths[2])])
    before_nms = Detector(*load_florence(str(run / "epoch-04")))(paths)
    for record, found, earlier in zip(records, final, before_nms, strict=True):
        assert found.xyxy == pytest.approx(np.array([box["box"] for box in record["detections"]]), abs=0.01)
        assert np.array_equal(nms(earlier, 0.5, by_confidence=True).xyxy, found.xyxy)
    assert Detector.from_pretrained(run)([]) == []


@pytest.mark.parametrize("kind", ["coco", "yolo"])
def test_an_export_of_photos_and_strided_video_is_read_back(run, scenes, tmp_path, kind):
    images, exif = [Image.open(path) for path in sorted(scenes.glob("train/aerial/*.png"))], Image.Exif()
    exif[274] = 6
    (tmp_path / "in/b").mkdir(parents=True)
    for name, image in zip(("b/1.jpg", "b/1.png", "b_1.png"), images, strict=False):
        image.resize((128, 160)).save(tmp_path / "in" / name, exif=exif)
    with sv.VideoSink(str(tmp_path / "in/v.mp4"), sv.VideoInfo(128, 128, 12)) as sink:
        for image in images:
            sink.write_frame(sv.pillow_to_cv2(image))
    records = detect(run, tmp_path / "in", tmp_path / "out", "--stride", 4, "--export", kind, "--workers", 1)
    assert [record.get("frame") for record in records] == [None] * 3 + [0, 4, 8]
    copy = sv.VideoInfo.from_video_path(str(tmp_path / "out/v.mp4"))
    assert (copy.total_frames, copy.fps) == (3, 3)

    for folder in ("out", "out/dataset"):
        loaded = load_dataset([tmp_path / folder])
        for record, frame in zip(records, loaded.splits["train"], strict=True):
            boxes = [box for box in record["detections"] if min(np.subtract(box["box"][2:], box["box"][:2])) > 0]
            assert frame.size == (record["width"], record["height"])
            assert frame.boxes == pytest.approx(np.reshape([box["box"] for box in boxes], (-1, 4)), abs=0.02)
            assert [loaded.classes[label] for label in frame.labels] == [box["name"] for box in boxes]


@pytest.mark.parametrize("kind", ["coco", "yolo"])
def test_an_export_trains_under_any_name_and_is_never_taken_for_the_data(run, scenes, tmp_path, kind):
    data = shutil.copytree(scenes, tmp_path / "data")
    expected = fingerprint(load_dataset([data]))
    detect(run, scenes, data / "more/test", "--export", kind)
    moved = shutil.copytree(data / "more/test/dataset", data / "more/val")
    assert fingerprint(load_dataset([data])) == expected
    assert "delete its crossvl-export.txt" in refusal(call, "data", data / "more")

    seen = trained_on(str(run), [])
    for folder in (data / "more/test", data / "more/test/dataset", moved):
        splits = load_dataset([folder], model=str(run)).splits
        assert list(splits) == ["train", "val", "test"]
        assert sum(frame.origin in seen for frame in splits["train"]) == 18  # though each was saved anew
    if kind == "yolo":
        keys = yaml.safe_load((moved / "data.yaml").read_bytes())
        assert (moved / keys["train"]).is_dir() and (moved / keys["val"]).is_dir()


@pytest.mark.parametrize("kind", ["coco", "yolo"])
def test_an_export_is_whole_after_ctrl_c(run, scenes, tmp_path, monkeypatch, kind):
    real = os.replace
    monkeypatch.setattr(os, "replace", lambda *args: (real(*args), signal.raise_signal(signal.SIGINT)))
    with pytest.raises(SystemExit, match="1"):  # it comes again and again, also as the labels are written
        detect(run, scenes, tmp_path, "--export", kind, "--workers", 3)
    monkeypatch.undo()
    records = json.loads((tmp_path / "detections.json").read_bytes())
    frames = load_dataset([tmp_path / "dataset"]).frames()
    assert 0 < len(records) == len(frames) == len(list(tmp_path.glob("dataset/images/*.png"))) < 30


def test_a_video_is_whatever_the_decoder_opens(run, tmp_path):
    (folder := tmp_path / "in").mkdir()
    for name, container in (("a.ts", "mpegts"), ("b.dav", "matroska"), ("c", "avi")):
        with av.open(str(folder / name), "w", format=container) as file:
            stream = file.add_stream("mpeg4", rate=25, width=64, height=64)
            for noise in np.random.default_rng(0).integers(256, size=(3, 64, 64, 3), dtype=np.uint8):
                file.mux(stream.encode(av.VideoFrame.from_ndarray(noise)))
            file.mux(stream.encode())
    (folder / "c").write_bytes((folder / "c").read_bytes().replace(b"Lavf", b"L\xe9vf"))  # metadata that is not UTF-8
    (folder / "flight.txt").write_text("A long log of the flight.\n" * 2000)
    Image.new("RGB", (64, 64)).save(folder / "still.ppm")
    assert [record["file"] for record in detect(run, folder, tmp_path / "all")] == sorted(["a.ts", "b.dav", "c"] * 3)
    assert len(detect(run, folder / "b.dav", tmp_path / "video")) == 3
    assert "frame" not in detect(run, folder / "still.ppm", tmp_path / "still")[0]


def test_an_annotated_video_is_in_h264(run, tmp_path):
    with sv.VideoSink(str(tmp_path / "a.mp4"), sv.VideoInfo(64, 64, 10)) as sink:
        for shade in range(3):
            sink.write_frame(np.full((64, 64, 3), shade, dtype=np.uint8))
    detect(run, tmp_path / "a.mp4", tmp_path / "out")
    with av.open(tmp_path / "out/a.mp4") as file:
        stream = file.streams.video[0]
        assert (stream.codec_context.name, stream.codec_context.pix_fmt, stream.frames) == ("h264", "yuv420p", 3)
