import json
import re

import pytest
from helpers import call, coco_of, refusal, save_json, write_split

from reporting import diagnosis
from reporting.explain import ERRORS


def pictures_of(folder):
    linked = set(re.findall(r"\]\((.*?\.png)\)", (folder / "errors.md").read_text("utf-8")))
    assert linked == {path.name for path in folder.glob("*.png")}
    assert {name[:-4] for name in linked} == {path.stem for path in folder.glob("*.pdf")}
    return linked


def test_a_checkpoints_page_is_the_one_that_its_run_wrote(finished_run, tmp_path):
    result = json.loads(call("evaluate", finished_run, "--explain", tmp_path, "--json"))
    assert list(result["errors"]) == [name for name, _ in ERRORS.values()] and sum(result["errors"].values())
    ours, its = (
        (folder / "errors.md").read_text("utf-8").partition("\n")[2] for folder in (tmp_path, finished_run / "errors")
    )
    assert (
        ours == its and "aerial recall | ground boxes" in ours and f"mAP50 is {result['scored']['mAP50']:.2f}" in ours
    )
    assert "worst-frames.png" in pictures_of(tmp_path)


def test_anyones_predictions_with_their_images_or_without(tmp_path):
    truth = write_split(tmp_path / "val", classes=["<b>|車", "$x$"])
    boxes = json.loads(truth.read_bytes())["annotations"]
    guesses = [boxes[0] | {"score": 0.9, "cut_off": True}, boxes[1] | {"score": 0.2, "bbox": [60, 40, -9, -9]}]
    flags = ["--predictions", save_json(tmp_path / "p.json", guesses), "--explain", tmp_path / "why", "--json"]
    result = json.loads(call("evaluate", *flags, "--annotations", truth))
    assert result["best_threshold"] == 0.9 and (result["errors"]["missed"], result["errors"]["background"]) == (3, 1)
    page = (tmp_path / "why/errors.md").read_text("utf-8")
    assert r"\<b\>\|車" in page and "1 reached the length limit" in page and len(pictures_of(tmp_path / "why")) == 3

    apart = truth.rename(tmp_path / "truth.json")
    for data, count in (([], 2), (["--data", tmp_path], 3)):
        call("evaluate", *flags, "--annotations", apart, *data)
        assert len(pictures_of(tmp_path / "why")) == count


def test_no_detections_and_a_folder_of_the_users(tmp_path):
    files = ["--annotations", save_json(tmp_path / "a.json", coco_of(["a.png"]))]
    files += ["--predictions", save_json(tmp_path / "p.json", []), "--json", "--explain"]
    result = json.loads(call("evaluate", *files, tmp_path / "why"))
    assert result["best_threshold"] is None and result["errors"]["missed"] == 2
    (tmp_path / "confusion.png").write_text("mine")
    assert "of your own" in refusal(call, "evaluate", *files, tmp_path / "new/..")
    assert (tmp_path / "confusion.png").read_text() == "mine"


@pytest.mark.parametrize(
    "watched, kept, words",
    [
        ([10, 40, 30, 31], [30, 31], "peaked at epoch 2"),
        ([10, 20, 30, 35], [30, 35], "still rising"),
        ([10, 20, 30, 35], [35], "still rising"),
        ([10, 30.5, 30, 30], [30, 30.5], None),
        ([], [0], None),
    ],
)
def test_the_course_of_validation(watched, kept, words):
    log = [{"watch": {"epoch": epoch, "mAP": {"aerial": value}}} for epoch, value in enumerate(watched, 1)]
    candidates = {str(epoch): value for epoch, value in enumerate(kept, len(watched) - len(kept) + 1)}
    notes = diagnosis.course_of_validation(log, {"val": {"aerial": {}}, "candidates": candidates}, 0)
    assert [words in note for note in notes] == ([True] if words else [])


@pytest.mark.parametrize("ground, collapsed", [([0.01, 0.99, 0], True), ([0.99, 0.01, 0], False)])
def test_routing_has_collapsed_if_both_views_take_one_pathway(ground, collapsed):
    log = [{"routing": {"aerial": [0.3, 0.3, 0.4]}}] * 50 + [{"routing": {"aerial": [0, 1, 0], "ground": ground}}] * 20
    assert bool(diagnosis.collapsed_routing(log)) == collapsed


@pytest.mark.parametrize("min_steps, flag", [(0, "--epochs"), (10, "--epochs"), (90, "--min-steps")])
def test_advice_names_the_flag_that_set_the_runs_length(min_steps, flag):
    log = [{"step": step} for step in range(100)]
    (note,) = diagnosis.course_of_validation(log, {"val": {"main": {}}, "candidates": {"1": 5, "2": 9}}, min_steps)
    assert note.endswith(f"more {flag} may help")
