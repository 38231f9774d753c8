"""The same results, sooner: overrides for model.py's calls into transformers.

They are put in place from outside, so nothing here is needed to read or change the method.
"""

from fast.detection import FastDetector
from fast.training import speed_up_training

__all__ = ["FastDetector", "speed_up_training"]
