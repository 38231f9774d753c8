"""A checkpoint's README.md: what it detects, how it was made, how well it does, how to use it."""

import json
import re
from itertools import product
from pathlib import Path

from config import non_default_settings
from reporting.errors import rounded_down
from reporting.experiments import KINDS, LEGEND, leaks, model_name, split_and_view
from reporting.tables import as_markdown, escaped
from runtime.files import read_json, write_text
from runtime.run_folder import Run

# Microsoft's own weights, under any of their names on the hub.
FLORENCE_2 = r"(microsoft|florence-community)/Florence-2-(base|large)(-ft)?"
USE = """CrossVL gives the boxes that the figures above are for, each with a score:

```python
from crossvl.decode import Detector  # in a clone: from decode import Detector

detector = Detector.from_pretrained("THIS_FOLDER")
detections = detector(["street.jpg"])[0]
```

Plain transformers runs it too, without scores, NMS, tiles or a limit on the class names:

```python
from PIL import Image
from transformers import AutoProcessor, Florence2ForConditionalGeneration

model = Florence2ForConditionalGeneration.from_pretrained("THIS_FOLDER")
processor = AutoProcessor.from_pretrained("THIS_FOLDER")
image = Image.open("street.jpg").convert("RGB")
tokens = model.generate(**processor(text="<OD>", images=image, return_tensors="pt"))
text = processor.batch_decode(tokens, skip_special_tokens=False)[0]
print(processor.post_process_generation(text, task="<OD>", image_size=image.size))
```"""
USE_A_FORK = """A fork trained this model, and it needs that fork's code. In the fork's clone:

```python
from evaluate import load_detector

detector = load_detector("THIS_FOLDER")
detections = detector(["street.jpg"])[0]
```"""


def figures(checkpoint: Path) -> str:
    results = {}
    for split, view in product(("val", "test"), ("aerial", "ground", "main")):
        file = checkpoint / "scores" / f"{split}-{view}.json"
        if file.is_file():
            results[split_and_view(split, view)] = read_json(file)
    rows = []
    for name, result in results.items():
        means = {f"{kind} {key}": result[kind][key] for kind in KINDS for key in ("mAP", "mAP50")}
        rows.append({"": name, "images": result["images"], **means})
    return "\n\n".join([as_markdown(rows), LEGEND, *leaks(results)]) if rows else "It is unscored."


def base_model(model: str) -> tuple[list[str], str]:
    """Return the base model's lines of hub metadata, and a sentence on its licence."""
    if model == "tiny":
        return [], "none applies, since the tiny model has no pretrained weights"
    metadata = [] if Path(model).is_absolute() else [f"base_model: {json.dumps(model)}"]
    if re.fullmatch(FLORENCE_2, model):
        return [*metadata, "license: mit"], "MIT"
    return metadata, "see that model's card; Microsoft's own Florence-2 has the MIT licence"


def write(run: Run, epoch: int) -> None:
    """Cards get shared, so they give the names of folders and not their paths."""
    config = run.config()
    settings = config["settings"]
    changed = non_default_settings(settings)
    changed.pop("model", None)
    metadata, licence = base_model(settings["model"])
    recorded = read_json(run.checkpoint(epoch) / "config.json")["crossvl"]
    facts = {
        "Classes": ", ".join(config["classes"]),
        "Data": ", ".join(Path(folder).name for folder in settings["data"]) or "drawn scenes",
        "Base model": model_name(settings["model"]),
        "Its licence": licence,
        "Recipe": settings.get("recipe", "paper"),
        "Training": f"method {settings['method']}, seed {settings['seed']}, epoch {epoch} of "
        f"{settings['epochs']}, {config['steps']:,} steps at a learning rate of {settings['lr']:g}",
        "Input": f"{settings['image_size']} px, with --tiles {settings['tiles']}",
        "Other settings": ", ".join(f"{key}={value}" for key, value in changed.items()) or "none",
    }
    if recorded.get("best_threshold") is not None:
        best = rounded_down(recorded["best_threshold"])
        facts["Best threshold"] = f'{best}, by F1 on validation; threshold="best" uses it'
    made = "fine-tuned with CrossVL" if epoch else "not fine-tuned, as scored by CrossVL"
    title = escaped(f"{config['label']} Florence-2, {made}")
    lines = [f"- **{key}:** {escaped(text)}" for key, text in facts.items()]
    metadata += ["library_name: transformers", "pipeline_tag: image-text-to-text"]
    head = "\n".join(["---", *metadata, "tags: [florence-2, crossvl, object-detection]", "---"])
    use = USE_A_FORK if recorded.get("fork") else USE
    page = [head, f"# {title}", "\n".join(lines), figures(run.checkpoint(epoch)), use]
    write_text(run.checkpoint(epoch) / "README.md", "\n\n".join(page) + "\n")
