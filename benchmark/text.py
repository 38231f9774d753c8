"""bench.py's results as text."""

from typing import Any

from runtime.cli import table

SIDE_NAMES = {"baseline": "transformers", "compiled": "compiled transformers", "ours": "CrossVL"}


def cases_table(cases: dict[str, Any]) -> str:
    rows = [["case", "side", "batch", "images/s", "peak GB"]]
    lines = []
    for name, case in cases.items():
        for side in filter(case.__contains__, SIDE_NAMES):
            figures = case[side]
            batch = f"{figures.get('batch', case['batch']):.0f}"
            memory = f"{figures['peak_gb']:.1f}" if "peak_gb" in figures else "-"
            speed = f"{figures['images_per_second']:.3g}"
            rows.append([name, SIDE_NAMES[side], batch, speed, memory])
        if "peak_share" in case:
            peak, cpa = f"{case['peak_share']:.1%}", f"{case['cpa_share']:.1%}"
            lines.append(f"{name} reaches {peak} of the matmul peak, and CPA is {cpa} of a step.")
    return "\n".join([table(rows, labels=2), *lines])


def as_text(result: dict[str, Any]) -> str:
    lines = [
        f"These figures are for {result['device']}, {result['precision']} and the "
        f"{result['shape']} shape. The matmul peak is {result['matmul_peak_gflops']:,.0f} GFLOP/s."
    ]
    if result["cases"]:
        lines.append(cases_table(result["cases"]))
        lines.append("A ratio above 1 means that CrossVL is faster, or needs less memory:")
        lines.append(table([[name, f"{ratio:.2f}x"] for name, ratio in result["ratios"].items()]))
    if run := result.get("files_to_map"):
        lines.append(
            f"train.py took {run['seconds']:.0f} s for {run['epochs']} epochs of {run['pairs']:,} "
            f"pairs, from files to mAP. "
            f"Training ran at {run['train_images_per_second']:.3g} images/s."
        )
    for unit, sides in result.get("launches", {}).items():
        for side, figures in sides.items():
            lines.append(f"{SIDE_NAMES[side]} makes {figures['launches']:,} launches for a {unit}.")
        lines.append("CrossVL's costliest ones take these milliseconds:")
        for name, milliseconds in sides["ours"]["costliest"]:
            lines.append(f"{milliseconds:12.3f}  {name[:100]}")
    return "\n".join(lines)
