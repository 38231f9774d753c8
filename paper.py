"""The paper's figures, in percent, for report.py to set beside ours. None of them was measured here.

Zhipeng Liu and Chunbo Luo, "CrossVL: Complexity-Aware Feature Routing and Paired Curriculum for Cross-View
Vision-Language Detection", CVPR 2026. All are on MAVREC's aerial view, unless they say otherwise.
"""

# Tables 1 and 2, and Section 4.2 for LoRA: mAP on validation and on test.
MAP = {
    "baseline": (63.73, 58.66),
    "cpa": (64.49, 60.66),
    "curriculum": (64.37, 56.53),
    "both": (65.35, 61.03),
    "cpa, single_path=True": (64.68, 60.09),
    "baseline, lora=16": (None, 24.17),
}

# Table 3: ground mAP less aerial mAP, on validation and on test.
GAP = {"baseline": (5.71, 8.63), "cpa": (6.42, 9.30), "curriculum": (6.09, 12.59), "both": (3.73, 6.65)}

# Table 1, which takes them from Dutta et al., CVPR 2024: mAP on validation and on test.
VISION_ONLY = {
    "DETR": (24.9, 23.6),
    "Deformable DETR": (13.1, 10.3),
    "Deformable DETR, pretrained on COCO": (31.0, 33.2),
    "YOLO-NAS-L": (30.3, 27.0),
    "YOLOv7": (31.3, 31.9),
}

# The supplement's Table 4: for each method and seed, mAP on validation and on test at epochs 8, 9 and 10.
TABLE_4 = {
    ("baseline", 42): [(62.24, 59.36), (62.74, 56.91), (62.90, 56.36)],
    ("baseline", 123): [(62.94, 57.44), (64.53, 60.46), (58.19, 58.69)],
    ("baseline", 789): [(55.13, 59.02), (63.92, 59.17), (50.90, 57.32)],
    ("cpa", 42): [(63.76, 59.33), (63.62, 59.42), (63.64, 59.84)],
    ("cpa", 123): [(64.73, 61.71), (65.26, 62.00), (64.71, 62.01)],
    ("cpa", 789): [(63.10, 59.01), (64.45, 60.65), (64.24, 61.34)],
    ("curriculum", 42): [(65.80, 62.22), (66.80, 61.27), (69.92, 61.59)],
    ("curriculum", 123): [(59.10, 49.77), (56.33, 50.38), (55.35, 53.42)],
    ("curriculum", 789): [(64.11, 58.23), (63.93, 60.11), (63.72, 61.96)],
    ("both", 42): [(64.52, 58.89), (64.62, 59.62), (64.99, 61.84)],
    ("both", 123): [(64.42, 60.79), (66.14, 63.08), (66.81, 62.34)],
    ("both", 789): [(64.25, 58.93), (63.95, 59.01), (60.13, 58.81)],
}
