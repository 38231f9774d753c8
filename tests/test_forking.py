"""What forkers rely on: the recipes of docs/forking.md, and the parts that can be copied away."""

import json
import re
import shutil
import textwrap

import numpy as np
import pytest
from forked import Forked
from helpers import QUICK, ROOT, call, finish, refusal, spawn

from decode import Detector
from runtime.run_folder import Run

FOLDERS = ["decode", "fast", "readers", "reporting", "runtime"]


def copy_of_the_code(folder):
    for file in ROOT.glob("*.py"):
        shutil.copy(file, folder)
    for name in FOLDERS:
        shutil.copytree(ROOT / name, folder / name)


def edit(file, pattern, change):
    source, count = re.subn(pattern, lambda match: change(match[0]), file.read_text("utf-8"))
    assert count == 1
    file.write_text(source, "utf-8")


def as_csv(coco_file):
    coco = json.loads(coco_file.read_bytes())
    files = {image["id"]: image["file_name"] for image in coco["images"]}
    names = {category["id"]: category["name"] for category in coco["categories"]}
    lines = ["file,class,x,y,width,height"]
    for box in coco["annotations"]:
        row = [files[box["image_id"]], names[box["category_id"]], *box["bbox"]]
        lines.append(",".join(map(str, row)))
    coco_file.with_suffix(".csv").write_text("\n".join([*lines, files[1], "", ""]), "utf-8-sig")
    coco_file.unlink()


def recipe(heading):
    section = (ROOT / "docs/forking.md").read_text("utf-8").split(f"## {heading}")[1]
    return re.search(r"```python\n(.*?)```", section, re.DOTALL)[1]


def test_the_recipe_that_changes_inference(scenes, tmp_path):
    copy_of_the_code(tmp_path)
    command = ["train.py", *QUICK, "--data", scenes, "--epochs", 2, "--keep", 1, "--min-steps", 100]
    original = finish(Forked(*command, cwd=tmp_path))
    lines = textwrap.indent(recipe("Feed CPA's vector to the decoder"), " " * 8)
    edit(tmp_path / "model.py", r" +return visual, memory\n", lambda line: lines + line)

    out, err = Forked(*command, cwd=tmp_path).communicate()
    assert "selected epoch" in out and "fast path" not in err and "failed" not in err, err
    before, fork = (Run(tmp_path / printed.splitlines()[-1].split()[1]) for printed in (original, out))
    assert fork.folder.name.startswith(f"{before.folder.name}-code=")
    assert fork.read_log()[0]["detection"] != before.read_log()[0]["detection"]

    finish(Forked("evaluate.py", fork.folder, "--no-fast", "--out", "plain.json", cwd=tmp_path))
    files = tmp_path / "plain.predictions.json", fork.checkpoint(2) / "scores/val-aerial.predictions.json"
    plain, fast = (np.array([row["bbox"] for row in json.loads(file.read_bytes())]) for file in files)
    assert len(fast) and fast == pytest.approx(plain, abs=0.01)
    assert "use the code that trained it" in refusal(call, "evaluate", fork.folder)  # this code is the original


def test_the_recipes_that_change_training(scenes, finished_run, tmp_path):
    headings = "Add a fourth pathway", "Decay `p_pair`", "Read a new layout", "Pull a pair's features"
    pathway, cosine, reader, pair_loss = map(recipe, headings)
    copy_of_the_code(tmp_path)
    edit(tmp_path / "cpa.py", r"\nPATHWAYS = .*\n", lambda line: line + pathway)
    edit(tmp_path / "curriculum.py", r"return \(t2 - t\).*\n", lambda _: cosine)
    edit(tmp_path / "readers/folders.py", r"\nREADERS = .*\n", lambda line: line + reader)
    edit(tmp_path / "model.py", r" +return out\n", lambda line: textwrap.indent(pair_loss, " " * 8) + line)

    folder = shutil.copytree(scenes, tmp_path / "csv")
    for file in folder.glob("*/*/annotations.json"):
        as_csv(file)
    original = Run(shutil.copytree(finished_run, tmp_path / "runs/both-42"))
    flags = [*QUICK, "--data", folder, "--epochs", 4, "--tag", "peak"]
    finish(Forked("train.py", *flags, cwd=tmp_path))
    (fork,) = map(Run, tmp_path.glob("runs/both-42-tag=peak*"))

    steps = [line for line in fork.read_log() if "step" in line]
    assert len(steps[0]["routing"]["aerial"]) == 4
    assert steps[0]["pair_loss"] > 0 and 0 in [step["pair_loss"] for step in steps[-5:]]
    terms = [steps[0][name] for name in ("detection", "align", "entropy", "pair_loss")]
    assert steps[0]["loss"] == pytest.approx(np.dot(terms, [1, 0.1, 0.01, 1]))
    assert steps[8]["p_pair"] == pytest.approx((1 + 0.5**0.5) / 2)  # a quarter of the way down
    assert fork.config()["data"] == original.config()["data"]  # the same boxes and pairs
    assert fork.config()["code_hash"] != original.config()["code_hash"]

    assert len(Detector.from_pretrained(fork.folder)(ROOT / "docs/scene.png")) == 1  # a stock checkpoint

    finish(Forked("report.py", "runs", cwd=tmp_path))
    report = (tmp_path / "runs/report.md").read_text("utf-8")
    assert "| both |" in report and "| both, tag=peak |" in report and "Left out" not in report
    assert "- both, tag=peak against both: " in report and "| both | both, tag=peak |" in report
    assert report.count("| dense |") == 4 and report.count("| peak |") == 2  # each by its own


USE_ALONE = """
import sys
from PIL import Image
from mine.cpa import CPA
from mine.curriculum import p_pair
from mine.decode import Detector, tiles
from mine.decode.loading import load_florence

found = Detector(*load_florence(sys.argv[1]))([Image.new("RGB", (9, 9))])
print(len(found), len(CPA(8).pathways), p_pair(0), len(tiles.windows(2)))
"""


def test_cpa_the_curriculum_and_decode_work_when_copied_away(finished_run, tmp_path):
    shutil.copytree(ROOT / "decode", tmp_path / "mine/decode")
    for name in ("cpa.py", "curriculum.py"):
        shutil.copy(ROOT / name, tmp_path / "mine")
    printed = finish(spawn("-c", USE_ALONE, finished_run / "epoch-04", cwd=tmp_path))
    assert printed.split() == ["1", "3", "1.0", "5"]
