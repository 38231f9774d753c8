import copy
import json
import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import supervision as sv
from helpers import (
    call,
    coco_of,
    detect,
    finish,
    frame_with,
    random_boxes,
    refusal,
    save_florence,
    save_json,
    spawn,
    train,
    write_split,
)
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from transformers import pipeline

from config import FLORENCE
from data import load_dataset
from decode.detector import Detector
from decode.nms import nms
from evaluate import SCORERS, coco_map, mark_looping
from model import CrossVL
from readers.coco_file import Labels
from readers.foreign_ids import class_labels
from reporting.experiments import FIGURES, KINDS, cut_off_causes
from reporting.model_card import base_model
from runtime.checkpoints import record


def noisy_case(seed, images=12, boxes=150):
    rng = np.random.default_rng(seed)
    truth = coco_of([f"{i}.png" for i in range(images)], (640, 480))
    truth["annotations"], results = [], []
    for number, box in enumerate(sv.xyxy_to_xywh(random_boxes(rng, boxes, (640, 480))).tolist(), 1):
        where = {"image_id": int(rng.integers(1, images + 1)), "category_id": int(rng.integers(1, 3))}
        crowd = int(number % 20 == 0)
        truth["annotations"].append(where | {"id": number, "bbox": box, "area": box[2] * box[3], "iscrowd": crowd})
        results.append(where | {"bbox": np.abs(box + rng.normal(0, 4, 4)).tolist(), "score": round(rng.random(), 1)})
    return truth, results


def score(folder, truth, results, *flags):
    files = [
        "--annotations",
        save_json(folder / "a.json", truth),
        "--predictions",
        save_json(folder / "p.json", results),
    ]
    return json.loads(call("evaluate", *files, "--json", *flags))


def assert_as_pycocotools(tmp_path, truth, results):
    ours = score(tmp_path, truth, results)
    for kind, rows in {"scored": results, "paper": [row | {"score": 1} for row in results]}.items():
        coco = COCO(tmp_path / "a.json")
        plain = COCOeval(coco, coco.loadRes([dict(row) for row in rows]), "bbox")
        plain.evaluate(), plain.accumulate(), plain.summarize()
        assert [ours[kind][key] for key in FIGURES] == pytest.approx(100 * plain.stats[:6], abs=1e-9)
        assert np.mean(list(ours[kind]["per_class"].values())) == pytest.approx(ours[kind]["mAP"])


@pytest.mark.parametrize("images, boxes", [(12, 150), (4, 300), (2, 500)])  # the last passes the limit of 100
@pytest.mark.parametrize("seed", range(3))
def test_figures_are_those_of_pycocotools(tmp_path, seed, images, boxes):
    truth, results = noisy_case(seed, images, boxes)
    results = results[boxes // 10 :] + results[-boxes // 10 :]  # some missed, and some twice
    assert_as_pycocotools(tmp_path, truth, results)


@pytest.mark.parametrize("seed", range(8))
def test_stray_guesses_and_boxes_on_the_size_limits_score_as_in_pycocotools(tmp_path, seed):
    rng = np.random.default_rng(seed)
    truth, results = noisy_case(seed, images=3, boxes=120)
    for box in truth["annotations"]:  # a mask's area need not be its box's, and a limit belongs to both ranges
        box["area"] = rng.choice([box["area"], 32**2, 96**2, 500]).item()
    strays = noisy_case(seed + 100, images=3, boxes=600)[1]
    assert_as_pycocotools(tmp_path, truth, rng.permutation(results + strays).tolist())


@pytest.mark.parametrize(
    "odd", [{"category_id": 57}, {"bbox": [90, 90, -30, 40]}, {"bbox": [90, 90, -30, -40]}, {"bbox": [90, 90, 0, 0]}]
)
def test_odd_guesses_score_as_in_pycocotools(tmp_path, odd):
    truth, results = noisy_case(0, images=3)
    assert_as_pycocotools(tmp_path, truth, [row | odd if n % 7 == 0 else row for n, row in enumerate(results)])


def test_confidence_is_a_score_and_any_other_key_is_refused(tmp_path):
    truth, results = noisy_case(0)

    def with_key(key):
        return [{key if name == "score" else name: value for name, value in row.items()} for row in results]

    assert score(tmp_path, truth, with_key("confidence")) == score(tmp_path, truth, results)
    assert "no 'score'" in refusal(score, tmp_path, truth, with_key("prob"))
    del results[3]["score"]
    assert "no 'score'" in refusal(score, tmp_path, truth, results)


def test_two_spellings_of_a_number_can_be_two_images(tmp_path):
    truth, results = noisy_case(0, images=3)
    expected, spelling = score(tmp_path, truth, results)["scored"], {1: "01", 2: "1", 3: "003"}
    for image in truth["images"]:
        image["id"] = spelling[image["id"]]
    for box in truth["annotations"]:
        box["image_id"] = spelling[box["image_id"]]
    results = [row | {"image_id": {1: "01", 2: 1, 3: 3}[row["image_id"]]} for row in results]
    assert score(tmp_path, truth, results)["scored"] == expected


def test_where_the_cap_bites_the_figure_without_it_is_given_too(tmp_path, capsys):
    truth, results = noisy_case(0, images=2, boxes=500)
    ours = score(tmp_path, truth, results)["scored"]
    assert f"{ours['mAP_uncapped']:.2f} (scored)" in capsys.readouterr().err
    plain = COCOeval(coco := COCO(tmp_path / "a.json"), coco.loadRes(results), "bbox")
    plain.params.maxDets = [1000]
    plain.evaluate(), plain.accumulate()
    assert ours["mAP_uncapped"] == pytest.approx(100 * plain.eval["precision"][..., 0, 0].mean()) != ours["mAP"]
    assert "mAP_uncapped" not in score(tmp_path, *noisy_case(0))["scored"]


def test_ids_and_order_that_mislead_pycocotools_change_nothing(tmp_path):
    truth, results = noisy_case(0)
    expected = score(tmp_path, truth, results)
    for box in truth["annotations"]:
        box |= {"id": 0, "image_id": str(box["image_id"])}
        del box["area"]
    truth["images"] = [image | {"id": str(image["id"])} for image in reversed(truth["images"])]
    again = score(tmp_path, truth, results)
    assert [again[kind]["mAP"] for kind in KINDS] == [expected[kind]["mAP"] for kind in KINDS]


def test_ground_truth_scores_100(tmp_path):
    truth, _ = noisy_case(1)
    for results in (truth["annotations"], truth):
        assert [score(tmp_path, truth, results)[kind]["mAP"] for kind in KINDS] == pytest.approx([100, 100])


@pytest.mark.parametrize("name", ["cvat_video_traffic", "hit_uav_original", "labelme2coco_cloth", "roboflow_traffic"])
def test_a_real_export_scores_100_against_itself(samples, tmp_path, name):
    truth = json.loads((samples / f"data/exports/{name}.json").read_bytes())
    assert score(tmp_path, truth, truth.get("annotations") or truth["annotation"])["paper"]["mAP"] == pytest.approx(100)


def test_no_detections_score_0_and_no_ground_truth_is_null(tmp_path):
    truth = coco_of(["a.png"])
    truth["categories"].append({"id": 9, "name": "tram"})
    paper = score(tmp_path, truth, [])["paper"]
    assert (paper["mAP"], paper["mAP_S"], paper["mAP_L"]) == (0, 0, None)
    assert paper["per_class"] == {"car": 0, "person": 0, "tram": None}


def test_the_limit_of_100_counts_for_each_class():
    boxes = np.array([[x, y, x + 8, y + 8] for x in range(0, 200, 10) for y in range(0, 100, 10)], dtype=float)
    for labels, expected in ((np.arange(200) % 2, 100), (np.zeros(200, int), 100 * 51 / 101)):
        found = sv.Detections(boxes, class_id=labels)
        assert coco_map([frame_with(boxes, labels)], [found], ["a", "b"], "paper")["mAP"] == pytest.approx(expected)


def test_nms_keeps_the_earlier_box_its_name_and_the_order():
    boxes = np.array([[50, 50, 60, 60], [0, 0, 10, 10], [0, 0, 10, 11], [0, 0, 10, 10]], dtype=float)
    names = {"class_name": np.array(["b", "a", "a", "b"])}
    found = sv.Detections(boxes, None, np.array([0.1, 0.2, 0.9, 0.3]), np.array([1, 0, 0, 1]), data=names)
    kept = nms(found, 0.5)
    assert kept.confidence.tolist() == [0.1, 0.2, 0.3] and kept["class_name"].tolist() == ["b", "a", "b"]
    assert nms(found, 0.5, by_confidence=True).confidence.tolist() == [0.1, 0.9, 0.3]
    assert len(nms(sv.Detections.empty(), 0.5)) == 0


def test_a_file_gets_nms_only_by_flag(tmp_path):
    truth = coco_of(["a.png", "b.png"])
    assert score(tmp_path, truth, truth["annotations"] * 2)["paper"]["mAP"] < 90
    assert score(tmp_path, truth, truth["annotations"] * 2, "--nms", 0.5)["paper"]["mAP"] == pytest.approx(100)


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"image_id": 99}, "image_id 99"),
        ({"bbox": [1, 2, 3]}, "four numbers"),
        ({"score": float("nan")}, "finite"),
    ],
)
def test_bad_predictions_are_refused(tmp_path, change, cause):
    truth, results = noisy_case(0)
    results[5] |= change
    message = refusal(score, tmp_path, truth, results)
    assert "p.json" in message and cause in message


def test_a_checkpoint_a_run_and_its_predictions_file_agree(finished_run, scenes):
    result = json.loads((finished_run / "result.json").read_bytes())
    checkpoint, expected = finished_run / f"epoch-{result['epoch']:02}", result["test"]["ground"]
    assert json.loads(call("evaluate", finished_run, "--split", "test", "--view", "ground", "--json")) == expected
    assert json.loads(call("evaluate", checkpoint, "--data", scenes, "--json")) == result["val"]["aerial"]
    files = ["--predictions", checkpoint / "scores/test-ground.predictions.json"]
    from_file = json.loads(call("evaluate", *files, "--annotations", scenes / "test/ground/annotations.json", "--json"))
    assert from_file["scored"] == expected["scored"]


@pytest.mark.parametrize("script", ["evaluate", "detect"])
@pytest.mark.parametrize("flag, value", [("--tiles", 0), ("--tiles", 17), ("--nms", "nan"), ("--batch-size", 0)])
def test_bad_prediction_flags_are_refused_before_anything_is_read(script, flag, value):
    assert f"{flag} is {value}" in refusal(call, script, *["nothing"] * (1 + (script == "detect")), flag, value)


@pytest.mark.parametrize("out", ["a.json", "new/../p.json", "."])
def test_the_figures_never_replace_a_file_that_is_scored(tmp_path, out):
    truth = coco_of(["a.png"])
    refusal(score, tmp_path, truth, [], "--out", tmp_path / out)
    assert [json.loads((tmp_path / name).read_bytes()) for name in ("a.json", "p.json")] == [truth, []]


def test_no_output_replaces_the_data_or_the_checkpoint(finished_run, scenes, tmp_path):
    data, model = shutil.copytree(scenes, tmp_path / "data"), shutil.copytree(finished_run / "epoch-04", tmp_path / "m")
    for out in (data / "test/ground/annotations.json", model / "config.json"):
        assert "inputs" in refusal(call, "evaluate", model, "--data", data, "--out", out)
    assert "inputs" in refusal(call, "data", data, "--sheet", data / "val/aerial/val_00000.png")
    assert "inputs" in refusal(call, "evaluate", finished_run, "--out", finished_run / "result.json")


def test_common_classes_are_those_with_ten_boxes(tmp_path):
    truth = coco_of([f"{number}.png" for number in range(10)])
    truth["annotations"].pop()
    result = score(tmp_path, truth, truth["annotations"][::2])
    assert result["boxes"] == {"car": 10, "person": 9}
    assert (result["paper"]["mAP"], result["paper"]["mAP_common"]) == pytest.approx((50, 100))


def test_an_untuned_model_keeps_its_own_words_and_they_are_mapped(trained, tmp_path):
    florence, processor, pixels = trained  # which says car, traffic and traffic light
    untuned = copy.deepcopy(florence)
    del untuned.config.crossvl
    save_florence(tmp_path / "model", untuned, processor)
    for split in ("train", "val"):
        write_split(tmp_path / "data" / split, ["a.png"], classes=["Car", "Traffic_Light"])
        Image.fromarray(pixels[1].numpy()).save(tmp_path / "data" / split / "a.png")
        save_json(
            tmp_path / "data" / split / "_annotations.coco.json", coco_of(["a.png"], (32, 32), ["Car", "Traffic_Light"])
        )
    names = detect(Detector(florence, processor), pixels[1:2], [(32, 32)])[0]["class_name"].tolist()

    flags = ["--model", tmp_path / "model", "--image-size", 32, "--epochs", 0, "--method", "cpa", "--nms", 1]
    assert "match no class, such as 'traffic'" in train(tmp_path / "data", tmp_path / "run", *flags)
    result = json.loads(call("evaluate", tmp_path / "model", "--data", tmp_path / "data", "--nms", 1, "--json"))
    assert result["unmatched"]["commonest"] == {"traffic": names.count("traffic")}
    rows = json.loads((tmp_path / "run/epoch-00/scores/val-main.predictions.json").read_bytes())
    assert rows and [row["category_id"] for row in rows] == [1 + (name != "car") for name in names if name != "traffic"]


def test_a_whole_cvat_file_as_predictions(tmp_path):
    truth, results = noisy_case(0)
    expected = score(tmp_path, truth, results)["scored"]
    nested = [{"attributes": {"score": row.pop("score")}} | row for row in results]
    truth["annotations"].append(truth["annotations"][0] | {"bbox": [5, 5, 0, 9]})  # which none could find
    assert score(tmp_path, truth, truth | {"annotations": nested})["scored"] == expected

    for box in truth["annotations"][:-1]:
        box["attributes"] = {"rotation": 45}
    assert score(tmp_path, truth, truth | {"annotations": truth["annotations"][:-1]})["paper"]["mAP"] == pytest.approx(
        100
    )
    renumbered = [image | {"id": 13 - image["id"]} for image in truth["images"]]
    assert "has another id" in refusal(score, tmp_path, truth, truth | {"images": renumbered})


def test_either_scorer_gives_the_same_figures_with_no_detections_too(tmp_path):
    truth, results = noisy_case(0, images=2, boxes=500)
    for rows in (results, []):
        assert score(tmp_path, truth, rows, "--scorer", "pycocotools") == score(tmp_path, truth, rows)


def test_pycocotools_computes_a_runs_paper_test_figures(scenes, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setitem(SCORERS, "pycocotools", (COCO, lambda *args: calls.append(args) or COCOeval(*args)))
    train(scenes, tmp_path, "--epochs", 1)
    assert len(calls) == 2  # one for each view
    assert {box["score"] for _, results, _ in calls for box in results.anns.values()} <= {1}


def test_the_terminal_labels_each_classs_figures(tmp_path):
    truth, results = noisy_case(0)
    result = score(tmp_path, truth, results)
    text = call("evaluate", "--predictions", tmp_path / "p.json", "--annotations", tmp_path / "a.json")
    figures = [f"{result[kind][key]['car']:.2f}" for kind in KINDS for key in ("per_class", "per_class_50")]
    assert re.search("paper AP +paper AP50 +scored AP +scored AP50\ncar +\\d+ +" + " +".join(figures), text)
    assert np.mean(list(result["scored"]["per_class_50"].values())) == pytest.approx(result["scored"]["mAP50"])


def write_yolo(folder, count=40):
    """With no splits. The files' numbers are their ids too, but in another order."""
    rng = np.random.default_rng(0)
    for part in ("images", "labels"):
        (folder / part).mkdir(parents=True)
    for number in range(1, count + 1):
        Image.fromarray(rng.integers(256, size=(64, 64, 3), dtype=np.uint8)).save(folder / f"images/{number}.png")
        rows = [f"{row % 3} {x:.3f} {y:.3f} 0.1 0.1" for row, (x, y) in enumerate(rng.uniform(0.1, 0.9, (12, 2)))]
        (folder / f"labels/{number}.txt").write_text("\n".join(rows))
    (folder / "classes.txt").write_text("van\nbus\ncar")
    return folder


def perfect(frames, image_id, categories):
    rows = []
    for frame in frames:
        for box, label in zip(sv.xyxy_to_xywh(frame.boxes).tolist(), frame.labels, strict=True):
            rows.append({"image_id": image_id(frame), "category_id": categories[label], "bbox": box, "score": 0.9})
    return rows


def score_on(data, rows, *flags):
    file = save_json(data.parent / "p.json", rows)
    return json.loads(call("evaluate", "--predictions", file, "--data", data, "--json", *flags))


IMAGE_IDS = {
    "id": lambda frame: frame.id,
    "name": lambda frame: frame.path.name,
    "stem": lambda frame: frame.path.stem,
    "number": lambda frame: int(frame.path.stem),
    "path": lambda frame: f"C:\\elsewhere\\{frame.path.name}",
}


@pytest.mark.parametrize("spelling", IMAGE_IDS)
@pytest.mark.parametrize("split", ["train", "test"])
def test_another_detector_on_any_data_by_ids_or_names(tmp_path, spelling, split):
    dataset = load_dataset([data := write_yolo(tmp_path / "data")])
    frames = dataset.splits[split]
    for categories, its_frames in (([1, 2, 3], frames), (["Bus", "car", "van"], dataset.frames())):
        result = score_on(data, perfect(its_frames, IMAGE_IDS[spelling], categories), "--split", split)
        assert (result["images"], result["scored"]["mAP"]) == (len(frames), pytest.approx(100))


@pytest.mark.parametrize(
    "categories, cause", [([6, 3, 8], "mostly not the data's"), ([2, 3, 1], "boxes lie on"), ("xyz", "mostly not")]
)
def test_categories_that_are_not_the_datas_are_refused(tmp_path, categories, cause):
    frames = load_dataset([data := write_yolo(tmp_path / "data")]).splits["test"]
    assert cause in refusal(score_on, data, perfect(frames, IMAGE_IDS["name"], categories), "--split", "test")


def test_cocos_own_numbers_for_vehicles_are_refused_though_half_of_them_are_ours():
    labels = Labels([{"id": number, "name": name} for number, name in enumerate("abcde", 1)])
    for others in ([], [1], [1, 2], [1, 7]):
        with pytest.raises(ValueError, match="not the data's"):
            class_labels([3] * 9 + [4, 6, 8, *others], labels, set(range(5)))
    assert class_labels([1, 2, 3, 4, 6, 8], labels, set(range(4))).tolist() == [0, 1, 2, 3, -1, -1]


def test_boxes_may_be_in_the_declared_size_or_in_the_files(tmp_path):
    truth = write_split(tmp_path / "data/val")
    (frame, *_) = frames = load_dataset([tmp_path / "data"], needed=["val"]).splits["val"]
    for each in frames:
        Image.open(each.path).resize([int(2 * side) for side in frame.size]).save(each.path)
    for scale in (1, 2):
        rows = [
            box | {"bbox": [scale * x for x in box["bbox"]]} for box in json.loads(truth.read_bytes())["annotations"]
        ]
        assert score_on(tmp_path / "data", rows)["scored"]["mAP"] == pytest.approx(100)


@pytest.fixture(scope="module")
def run_that_detects(scenes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("detects")
    for split in ("train", "val", "test"):  # the same frames, so that so short a run finds something
        shutil.copytree(scenes / "train/aerial", folder / "data" / split)
    assert "gap" not in train(folder / "data", folder / "run", "--method", "baseline", "--epochs", 30, "--keep", 1)
    return folder / "run"


def test_validations_best_threshold_is_kept_and_used_on_test(run_that_detects, scenes, tmp_path):
    result = json.loads((run_that_detects / "result.json").read_bytes())
    best, checkpoint = result["best_threshold"], run_that_detects / f"epoch-{result['epoch']:02}"
    printed = re.search(r"F1 on validation\): (\S+)", call("evaluate", run_that_detects))[1]
    assert 0 <= best - float(printed) < 0.001 and f"threshold:** {printed}," in (checkpoint / "README.md").read_text()
    assert Detector.from_pretrained(run_that_detects, threshold="best").threshold == best
    on_test = json.loads(call("evaluate", run_that_detects, "--split", "test", "--threshold", "best", "--json"))
    assert on_test["threshold"] == best and {"precision", "recall"} <= on_test.keys()
    assert "best_threshold" not in on_test and on_test["scored"] == result["test"]["main"]["scored"]

    scores = {}
    for threshold in (0, "best"):
        call(
            "detect",
            run_that_detects,
            scenes / "train/aerial",
            "--threshold",
            threshold,
            "--out",
            tmp_path / str(threshold),
        )
        records = json.loads((tmp_path / f"{threshold}/detections.json").read_bytes())
        scores[threshold] = [box["score"] for record in records for box in record["detections"]]
    assert scores["best"] == [each for each in scores[0] if each >= float(f"{best:.4g}")]


def test_precision_and_recall_at_a_threshold(tmp_path):
    truth = coco_of(["a.png", "b.png"])
    rows = [box | {"score": 0.2 * n} for n, box in enumerate(truth["annotations"], 1)]
    rows[3]["bbox"] = [0, 0, 1, 1]
    result = score(tmp_path, truth, rows, "--threshold", 0.5)
    assert (result["precision"], result["recall"]) == (50, 25)
    assert "validation predictions" in refusal(score, tmp_path, truth, rows, "--threshold", "best")


@pytest.mark.parametrize("script", ["evaluate", "detect"])
@pytest.mark.parametrize("flags", ["--beams 0", "--beams 2 --pool-bins", "--threshold 1.5", "--threshold nan"])
def test_bad_decoding_flags_are_refused_before_anything_is_read(script, flags):
    assert flags.split()[0] in refusal(call, script, *["nothing"] * (1 + (script == "detect")), *flags.split())


@pytest.mark.parametrize(
    "flags, expected", [("", (1, True)), ("--beams 2", (2, False)), ("--no-pool-bins", (1, False))]
)
def test_decoding_is_chosen_after_training(finished_run, scenes, tmp_path, monkeypatch, flags, expected):
    model = shutil.copytree(finished_run / "epoch-04", tmp_path / "model")
    record(model, pool_bins=True)
    used, generate = set(), CrossVL.generate

    def spy(net, batches):
        used.add((net.florence.generation_config.num_beams, net.pool_bins))
        return generate(net, batches)

    monkeypatch.setattr(CrossVL, "generate", spy)
    call("evaluate", model, "--data", scenes, *flags.split())
    assert used == {expected}


@pytest.mark.parametrize("distinct, true, looping", [(24, 30, False), (2, 30, True), (24, 3, True), (0, 30, True)])
def test_a_looping_model_is_told_from_a_crowded_frame(distinct, true, looping):
    boxes = np.array([[10 * x, 0, 10 * x + 8, 8] for x in range(30)], dtype=float)
    written = boxes[np.arange(24) % distinct] if distinct else boxes[:0]
    found = sv.Detections(written, None, np.ones(len(written)), np.zeros(len(written), int), metadata={"cut_off": True})
    mark_looping(found, SimpleNamespace(net=SimpleNamespace(max_length=100)), frame_with(boxes[:true], [0] * true))
    assert found.metadata["looping"] == looping
    (cause,) = cut_off_causes(1, int(looping))
    assert ("looping" in cause, "--tiles" in cause) == (looping, not looping)


def test_the_model_cards_snippet_and_pipeline_run_in_plain_transformers(run_that_detects, scenes):
    checkpoint, image = run_that_detects / "epoch-30", scenes / "train/aerial/train_00000.png"
    card = (checkpoint / "README.md").read_text()
    code = re.findall("```python(.*?)```", card, re.DOTALL)[-1]
    names = {}
    exec(code.replace("THIS_FOLDER", checkpoint.as_posix()).replace("street.jpg", image.as_posix()), names)
    (expected,) = Detector.from_pretrained(checkpoint)([image])
    assert "decode import" not in code and expected["class_name"][0] in names["text"]
    assert pipeline(re.search("pipeline_tag: (.*)", card)[1], model=str(checkpoint))(str(image), text="<OD>")
    assert base_model(FLORENCE) == ([f'base_model: "{FLORENCE}"', "license: mit"], "MIT")
    assert base_model(str(checkpoint))[0] == []


def test_a_command_starts_with_a_notebooks_backend(monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "module://matplotlib_inline.backend_inline")
    process = spawn("evaluate.py", "--help")
    finish(process)
    assert process.returncode == 0


@pytest.mark.parametrize(
    "change, cause",
    [
        (lambda row: {"bbox": sv.xywh_to_xyxy(np.array([row["bbox"]]))[0].tolist()}, "corners"),
        (lambda row: {"bbox": (np.array(row["bbox"]) / [640, 480, 640, 480]).tolist()}, "fractions"),
        (lambda row: {"category_id": row["category_id"] - 1}, "categor"),
        (lambda row: {"category_id": row["category_id"] + 1}, "categor"),
    ],
)
def test_another_box_format_or_numbering_is_refused_even_with_few_boxes(tmp_path, change, cause):
    truth, results = noisy_case(0, boxes=14)
    assert cause in refusal(score, tmp_path, truth, [row | change(row) for row in results])


def test_close_ups_are_not_taken_for_corners(tmp_path):
    truth, results = noisy_case(0)
    assert score(tmp_path, truth, [row | {"bbox": [20, 10, 600, 450]} for row in results])["images"] == 12
