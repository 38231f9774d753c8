import csv
import json
import shutil

import pytest
from helpers import QUICK, call, refusal, save_json, train, write_paper_runs

from config import FLORENCE, STRONG


def rows_of(path):
    return {
        row[0]: dict(zip(rows[0], row, strict=True))
        for rows in [list(csv.reader(path.read_text("utf-8").splitlines()))]
        for row in rows[1:]
    }


def edit_config(run, key, **changes):
    config = json.loads((run / "config.json").read_bytes())
    config[key] |= changes
    (run / "config.json").write_text(json.dumps(config))


def set_code_hash(run, code_hash):
    config = json.loads((run / "config.json").read_bytes())
    (run / "config.json").write_text(json.dumps(config | {"code_hash": code_hash}))


def test_the_papers_table_4_gives_the_papers_means(tmp_path):
    write_paper_runs(tmp_path)
    call("report", tmp_path)
    main = rows_of(tmp_path / "report/main.csv")
    assert {
        name: (round(float(row["test mAP"]), 3), round(float(row["test mAP std"]), 2)) for name, row in main.items()
    } == {"baseline": (58.663, 2.10), "cpa": (60.660, 1.34), "curriculum": (56.530, 6.09), "both": (61.037, 1.84)}
    assert main["both"]["the paper's test mAP"] == "61.03"
    both = rows_of(tmp_path / "report/significance.csv")["both"]
    assert round(float(both["p"]), 2) == 0.22 and float(both["95% low"]) < 0 < float(both["95% high"])
    assert r"& \textbf{61.04 $\pm$ 1.84} &" in (latex := (tmp_path / "report/main.tex").read_text())
    assert latex.count("textbf") == 2 and "{lrrrr}" in latex
    assert "YOLOv7" in (tmp_path / "report.md").read_text("utf-8")


def test_other_settings_other_data_and_unfinished_runs_stay_apart(tmp_path):
    runs = write_paper_runs(tmp_path)
    for run, key, change in ((runs[0], "settings", {"lr": 0.5}), (runs[3], "data", {"train aerial": "other"})):
        edit_config(run, key, **change)
    (runs[-1] / "result.json").unlink()
    call("report", tmp_path)
    seeds = {name: row["seeds"] for name, row in rows_of(tmp_path / "report/1-main.csv").items()}
    assert seeds == {"baseline": "2", "cpa": "2", "curriculum": "3", "both": "2"}
    assert list(rows_of(tmp_path / "report/1-ablations.csv")) == ["baseline, lr=0.5"]
    assert list(rows_of(tmp_path / "report/2-main.csv")) == ["cpa"]
    assert "both-789: not finished" in (tmp_path / "report.md").read_text("utf-8")


def test_a_fork_is_set_beside_its_original_and_a_copy_is_refused(tmp_path):
    write_paper_runs(tmp_path)
    fork = shutil.copytree(tmp_path / "both-42", tmp_path / "peak-42")
    assert "only one can count" in refusal(call, "report", tmp_path)
    set_code_hash(fork, "edited")
    call("report", tmp_path)
    seeds = {name: row["seeds"] for name, row in rows_of(tmp_path / "report/main.csv").items()}
    assert seeds == {"baseline": "3", "cpa": "3", "curriculum": "3", "both": "3", "both (peak-42)": "1"}
    assert rows_of(tmp_path / "report/main.csv")["both"]["the paper's test mAP"] == "61.03"


def test_each_fork_is_tested_against_what_differs_least(tmp_path):
    write_paper_runs(tmp_path)
    forks = [("baseline", "aug", "a"), ("both", "both-aug", "a"), ("both", "peak", "b")]
    for method, name, code_hash in forks:
        set_code_hash(shutil.copytree(tmp_path / f"{method}-42", tmp_path / f"{name}-42"), code_hash)
    call("report", tmp_path)
    assert {name: row["against"] for name, row in rows_of(tmp_path / "report/significance.csv").items()} == {
        **dict.fromkeys(["baseline (aug-42)", "cpa", "curriculum", "both"], "baseline"),
        "both (peak-42)": "both",
        "both (both-aug-42)": "baseline (aug-42)",
    }


@pytest.mark.parametrize("tags, seeds", [([None] * 3, ["2", "1"]), ("aaa", ["3"]), ("abb", ["1", "2"])])
def test_runs_are_averaged_by_their_tag_or_with_none_by_their_code(tmp_path, tags, seeds):
    runs = write_paper_runs(tmp_path)[-3:]
    set_code_hash(runs[-1], "edited")
    for run, tag in zip(runs, tags, strict=True):
        edit_config(run, "settings", tag=tag)
    call("report", tmp_path)
    compared = rows_of(tmp_path / "report/significance.csv")
    assert [row["seeds of each"][0] for name, row in compared.items() if "both" in name] == seeds


def test_a_forks_flag_names_its_runs_alone_and_they_are_tested_against_the_baseline(tmp_path):
    for run in write_paper_runs(tmp_path):
        config = json.loads((run / "config.json").read_bytes())
        if config["settings"]["method"] != "both":
            del config["settings"]["entropy_weight"]  # as if these runs were older than the flag
            (run / "config.json").write_text(json.dumps(config))
        else:
            edit_config(run, "settings", entropy_weight=0.5)
    call("report", tmp_path)
    assert list(rows_of(tmp_path / "report/significance.csv")) == ["cpa", "curriculum", "both, entropy_weight=0.5"]


def test_routing_by_an_edited_cpa_says_so_and_is_not_kept(finished_run, tmp_path):
    set_code_hash(shutil.copytree(finished_run, tmp_path / "run"), "as it was")
    call("report", tmp_path)
    assert list(rows_of(tmp_path / "report/routing.csv")) == ["both"]  # train.py had measured it
    next(tmp_path.glob("run/*/scores/routing.json")).unlink()
    call("report", tmp_path)
    assert list(rows_of(tmp_path / "report/routing.csv")) == ["both, measured with today's cpa.py"]
    assert not list(tmp_path.glob("run/*/scores/routing.json"))


def test_settings_of_a_whole_study_keep_its_main_table_and_no_table_lingers(tmp_path):
    runs = write_paper_runs(tmp_path)
    for run in runs:
        edit_config(run, "settings", tiles=2, epochs=10 if run == runs[0] else 20)
    (tmp_path / "notes.json").touch()
    call("report", tmp_path)
    assert list(rows_of(tmp_path / "report/main.csv")) == ["baseline", "cpa", "curriculum", "both"]
    assert list(rows_of(tmp_path / "report/significance.csv")) == ["cpa", "curriculum", "both", "baseline, epochs=10"]
    assert list(rows_of(tmp_path / "report/ablations.csv")) == ["baseline, epochs=10"]
    (tmp_path / "report/mine.csv").touch()
    shutil.rmtree(runs[0])
    call("report", tmp_path)
    assert not (tmp_path / "report/ablations.csv").exists() and (tmp_path / "report/mine.csv").exists()


def test_a_study_runs_reports_and_takes_another_detector(scenes, tmp_path):
    flags = [*QUICK, "--data", scenes, "--epochs", 2, "--keep", 1, "--seeds", 7, "--out", tmp_path]
    call("study", *flags, "--experiments", "both", "zero-shot")
    report = (tmp_path / "report.md").read_text("utf-8")
    assert "zero-shot" in report and "demo" in report and "the paper's" not in report and "Left out" not in report
    assert {path.stem for path in tmp_path.glob("report/*.png")} == {
        "training",
        "routing-1",
        "detections",
        "seeds",
    }

    for name, view in (("oracle-test", "aerial"), ("stray", "ground")):
        truth = scenes / f"test/{view}/annotations.json"
        call("evaluate", "--predictions", truth, "--annotations", truth, "--out", tmp_path / f"{name}.json")
    shutil.copy(tmp_path / "oracle-test.json", tmp_path / "oracle.json")
    call("report", tmp_path)
    scored = rows_of(tmp_path / "report/scored.csv")
    assert float(scored["oracle"]["test mAP"]) == pytest.approx(100) and list(scored)[2:] == ["oracle", "oracle.json"]
    assert list(rows_of(tmp_path / "report/2-detectors.csv")) == ["both", "zero-shot", "stray"]


def test_other_detectors_need_no_run_and_share_a_table_only_on_the_same_boxes(scenes, tmp_path):
    assert "no finished run" in refusal(call, "report", tmp_path)
    save_json(tmp_path / "detr/result.json", {"epoch": 1})  # as examples/detr.py leaves it
    for name, split in (("detr", "test"), ("detr", "val"), ("yolo", "test")):
        flags = ["--predictions", scenes / split / "aerial/annotations.json", "--data", scenes, "--split", split]
        call("evaluate", *flags, "--out", tmp_path / f"{name}-{split}.json")
    call("report", tmp_path)
    on_test, on_val = (rows_of(tmp_path / f"report/{number}-detectors.csv") for number in (1, 2))
    assert (list(on_test), list(on_val)) == (["detr-test", "yolo-test"], ["detr-val"])
    assert float(on_val["detr-val"]["mAP"]) == pytest.approx(100)
    report = (tmp_path / "report.md").read_text("utf-8")
    assert "## 3 test aerial images" in report and "Left out" not in report


def test_tables_survive_moved_data(finished_run, tmp_path):
    edit_config(shutil.copytree(finished_run, tmp_path / "run"), "settings", data=[str(tmp_path / "gone")])
    call("report", tmp_path)
    assert "some figures" in (tmp_path / "report.md").read_text("utf-8") and rows_of(tmp_path / "report/main.csv")


@pytest.mark.parametrize("stored_labels", [True, False])  # a run of format 1 has no hash of them
def test_only_figures_on_the_same_boxes_classes_and_crowds_stand_together(
    finished_run, scenes, tmp_path, stored_labels
):
    result_file = shutil.copytree(finished_run, tmp_path / "runs/run") / "result.json"
    if not stored_labels:
        result_file.write_text(result_file.read_text().replace('"labels"', '"other"'))
    truth = json.loads((scenes / "test/aerial/annotations.json").read_bytes())
    first, *rest = truth["annotations"]
    other_id = next(category["id"] for category in truth["categories"] if category["id"] != first["category_id"])
    for name, change in {"same": {}, "class": {"category_id": other_id}, "crowd": {"iscrowd": 1}}.items():
        file = save_json(tmp_path / "truth.json", truth | {"annotations": [first | change, *rest]})
        call("evaluate", "--predictions", file, "--annotations", file, "--out", tmp_path / f"runs/{name}.json")
    call("report", tmp_path / "runs")
    assert list(rows_of(tmp_path / "runs/report/scored.csv")) == ["both", "same"]


def test_each_seed_is_shown_and_another_schedule_has_the_papers_figure(tmp_path):
    write_paper_runs(tmp_path)
    edit_config(shutil.copytree(tmp_path / "both-123", tmp_path / "early"), "settings", t1=0.2, t2=0.5)
    call("report", tmp_path)
    seeds = [row for row in csv.reader((tmp_path / "report/selection.csv").read_text().splitlines()) if row[0] == "cpa"]
    assert [row[3] for row in seeds] == ["8", "9", "9"] and sorted(row[4] for row in seeds)[::2] == ["59.33", "62.0"]
    assert rows_of(tmp_path / "report/ablations.csv")["both, t1=0.2, t2=0.5"]["the paper's test mAP"] == "60.6"
    sentence = "both against baseline: +2.37 mAP is not shown to be real. The interval over seeds includes 0"
    assert sentence in (tmp_path / "report.md").read_text("utf-8")


def test_a_gain_gets_an_interval_over_the_frames(scenes, tmp_path):
    for split in ("train", "val"):  # the same frames, so that so short a run finds something
        shutil.copytree(scenes / "train/aerial", tmp_path / "data" / split)
    for method in ("baseline", "cpa"):
        train(tmp_path / "data", tmp_path / f"{method}-42", "--method", method, "--epochs", 30, "--keep", 1)
    call("report", tmp_path)
    row = rows_of(tmp_path / "report/significance.csv")["cpa"]
    low, gain, high = (float(row[key]) for key in ("bootstrap low", "val mAP gain", "bootstrap high"))
    assert low < high and (low + high) / 2 == pytest.approx(gain)


@pytest.mark.parametrize("name", ["report.md", "report/main.csv"])
def test_a_report_of_the_users_own_is_not_replaced(tmp_path, name):
    write_paper_runs(tmp_path)
    save_json(tmp_path / name, "mine")
    assert "move it away" in refusal(call, "report", tmp_path) and (tmp_path / name).read_text() == '"mine"'


def test_each_experiment_is_set_against_its_nearest_neighbour_or_the_one_that_is_named(tmp_path):
    write_paper_runs(tmp_path)
    strong = STRONG | {"recipe": "strong", "lr": 5e-6, "min_steps": 2000}
    variants = [("both", strong), ("baseline", strong), ("cpa", {"single_path": True})]
    variants += [("both", {"tag": "mine", "depth": 3}), ("baseline", {"model": "/runs/first/epoch-04"})]
    for number, (method, changes) in enumerate(variants):
        edit_config(shutil.copytree(tmp_path / f"{method}-42", tmp_path / f"a{number}"), "settings", **changes)
    call("report", tmp_path)
    rows = rows_of(tmp_path / "report/significance.csv")
    found = {name: (row["against"], row["differences"]) for name, row in rows.items()}
    assert found["both, recipe=strong"] == ("baseline, recipe=strong", "method: baseline → both")
    assert found["cpa, single_path=True"] == ("cpa", "single_path: False → True")
    assert found["both, depth=3, tag=mine"] == ("both", "tag: None → mine; depth: None → 3")
    assert found["baseline, model=first/epoch-04"] == ("baseline", f"model: {FLORENCE} → first/epoch-04")
    assert found["baseline, recipe=strong"][1].count("→") == len(strong)
    assert f" model={FLORENCE}." in (tmp_path / "report.md").read_text("utf-8")

    for name in ("cpa", tmp_path / "cpa-123"):
        call("report", tmp_path, "--against", name)
        assert [row["against"] for row in rows_of(tmp_path / "report/significance.csv").values()] == ["cpa"] * 8
    assert "there are baseline; cpa" in refusal(call, "report", tmp_path, "--against", "detr")
