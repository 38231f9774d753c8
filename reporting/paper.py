"""The paper's figures, in percent, to set beside ours. None of them was measured here.

Zhipeng Liu and Chunbo Luo, "CrossVL: Complexity-Aware Feature Routing and Paired Curriculum for
Cross-View Vision-Language Detection", CVPR 2026. They are for MAVREC's aerial view.
"""

# Tables 1 and 2, and Section 4.2 for LoRA: mAP on validation and on test.
MAP = {
    "baseline": (63.73, 58.66),
    "cpa": (64.49, 60.66),
    "curriculum": (64.37, 56.53),
    "both": (65.35, 61.03),
    "cpa, single_path=True": (64.68, 60.09),
    "baseline, lora=16": (None, 24.17),
    "both, t1=0.2, t2=0.5": (65.66, 60.60),  # these two are the supplement's Table 14, seed 123
    "both, t1=0.5, t2=0.8": (65.77, 61.22),
}

# Table 3: ground mAP minus aerial mAP, on validation and on test.
GAP = {
    "baseline": (5.71, 8.63),
    "cpa": (6.42, 9.30),
    "curriculum": (6.09, 12.59),
    "both": (3.73, 6.65),
}

# Table 1, which takes them from Dutta et al., CVPR 2024: mAP on validation and on test.
VISION_ONLY = {
    "DETR": (24.9, 23.6),
    "Deformable DETR": (13.1, 10.3),
    "Deformable DETR, pretrained on COCO": (31.0, 33.2),
    "YOLO-NAS-L": (30.3, 27.0),
    "YOLOv7": (31.3, 31.9),
}
