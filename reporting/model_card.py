"""A checkpoint's README.md: what it detects, how it was made, how well it does, how to use it."""

from pathlib import Path

from config import non_default_settings
from reporting.experiments import KINDS, leaks
from reporting.tables import Table, escape_markdown
from runtime.files import read_json, write_text
from runtime.run_folder import Run

HEAD = """---
library_name: transformers
pipeline_tag: object-detection
tags: [florence-2, crossvl]
---"""
USE = """```python
from crossvl.decode import Detector  # in a clone: from decode import Detector

detector = Detector.from_pretrained("THIS_FOLDER")
detections = detector(["street.jpg"])[0]
```"""
USE_A_FORK = """A fork trained it, and unmodified Florence-2 gives other boxes. In its clone:

```python
from evaluate import load_detector

detector = load_detector("THIS_FOLDER")
detections = detector(["street.jpg"])[0]
```"""


def figures(checkpoint: Path) -> str:
    rows, notes = [], []
    for split in ("val", "test"):
        for view in ("aerial", "ground", "main"):
            file = checkpoint / "scores" / f"{split}-{view}.json"
            if file.is_file():
                result = read_json(file)
                means = [result[kind][key] for kind in KINDS for key in ("mAP", "mAP50")]
                rows.append([f"{split} {view}", result["images"], *means])
                notes += leaks({f"On {split} {view}": result})
    if not rows:
        return "It has not been scored."
    header = ["", "images", "paper mAP", "paper mAP50", "scored mAP", "scored mAP50"]
    legend = "In percent. `paper` gives every box the same score, and `scored` ranks by confidence."
    return "\n\n".join([Table(header, rows).markdown(), legend, *notes])


def write(run: Run, epoch: int) -> None:
    """Cards get shared, so folders go by their names alone."""
    config = run.config()
    settings = config["settings"]
    changed = non_default_settings(settings)
    changed.pop("model", None)
    model = Path(settings["model"])
    facts = {
        "Classes": ", ".join(config["classes"]),
        "Data": ", ".join(Path(folder).name for folder in settings["data"]) or "drawn scenes",
        "Started from": model.name if model.is_absolute() else settings["model"],
        "Recipe": settings.get("recipe", "paper"),
        "Training": f"method {settings['method']}, seed {settings['seed']}, epoch {epoch} of "
        f"{settings['epochs']}, {config['steps']:,} steps in all at a rate of {settings['lr']:g}",
        "Input": f"{settings['image_size']} px, with --tiles {settings['tiles']}",
        "Other settings": ", ".join(f"{key}={value}" for key, value in changed.items()) or "none",
    }
    made = "fine-tuned with CrossVL" if epoch else "not fine-tuned, as scored by CrossVL"
    title = escape_markdown(f"{config['label']} Florence-2, {made}".strip())
    lines = [
        f"- **{key}:** {escape_markdown(' '.join(text.split()))}" for key, text in facts.items()
    ]
    recorded = read_json(run.checkpoint(epoch) / "config.json")["crossvl"]
    use = USE_A_FORK if recorded.get("fork") else USE
    page = [HEAD, f"# {title}", "\n".join(lines), figures(run.checkpoint(epoch)), use]
    write_text(run.checkpoint(epoch) / "README.md", "\n\n".join(page) + "\n")
