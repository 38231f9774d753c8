"""A checkpoint and images -> boxes with scores. This folder imports nothing else of ours.

detector = Detector.from_pretrained("runs/both-42")
detections = detector(["street.jpg"])[0]
"""

from .detector import Detector
from .grammar import Grammar, greedy_settings
from .loading import load_florence, recorded_settings
from .pixels import normalize
from .vocabulary import BINS, Output, Vocabulary

__all__ = [
    "BINS",
    "Detector",
    "Grammar",
    "Output",
    "Vocabulary",
    "greedy_settings",
    "load_florence",
    "normalize",
    "recorded_settings",
]
