"""Made format-2.tar.xz. It needs the code that released run format 2, and creates /stored.

git worktree add ../released 445a590
PYTHONPATH=../released python tests/stored/make_format_2.py
"""

import importlib
import json
import shutil
import signal
import sys
import tarfile
from contextlib import suppress
from pathlib import Path

import torch

MODULES = ["backbone.checkpoints", "backbone.tiny", "demo", "train"]
checkpoints, tiny, demo, train = map(importlib.import_module, MODULES)
STORE = Path("/stored")  # runs record where their data and model lie, so the tests replace this prefix
FLAGS = "--image-size 32 --max-length 32 --batch-size 4 --accumulation 1 --lr 0.01 --keep 1 --watch 2"
FLAGS += " --workers 0 --no-gradient-checkpointing"
STRONG = "--recipe strong --epochs 20 --min-steps 900 --mosaic 0.2 --zoom 0.03"


def run(name, flags, stop_after=None):
    real_step = train.train_step

    def step(net, step, *rest):
        if step.number + 1 == stop_after:
            signal.raise_signal(signal.SIGTERM)
        return real_step(net, step, *rest)

    train.train_step = step
    sys.argv = f"train.py {FLAGS} {flags} --data {STORE}/scenes --model {STORE}/model --out {STORE}/{name}".split()
    with suppress(SystemExit):
        train.main()
    train.train_step = real_step
    shutil.rmtree(STORE / name / "errors", ignore_errors=True)  # pictures, which nothing reads


# No splits, so validation and test are held out. One scene repeats, so that so small a model scores above 0.
for view in ("ground", "aerial"):
    folder = STORE / "scenes" / view
    demo.write_view(folder, "train", view, 1, demo.SIZE, 1)
    coco = json.loads((folder / "annotations.json").read_bytes())
    (image,), boxes = coco["images"], coco["annotations"]
    coco["images"], coco["annotations"] = [], []
    for number in range(1, 13):
        name = f"frame_{number:02}.png"
        shutil.copy(folder / image["file_name"], folder / name)
        coco["images"].append(image | {"id": number, "file_name": name})
        coco["annotations"] += [box | {"id": 100 * number + box["id"], "image_id": number} for box in boxes]
    (folder / image["file_name"]).unlink()
    (folder / "annotations.json").write_text(json.dumps(coco))

torch.manual_seed(0)
tiny.WIDTH = 16
checkpoints.save(STORE / "model", *tiny.make_tiny(sorted(demo.COLOURS), 32), None)
run("finished/both-42", STRONG)
run("interrupted/both-42", STRONG, stop_after=930)
run("others/single-path", "--method cpa --single-path --epochs 1 --t1 0.1")  # --t1 does nothing here

with tarfile.open(Path(__file__).with_name("format-2.tar.xz"), "w:xz") as archive:
    archive.add(STORE, ".")
