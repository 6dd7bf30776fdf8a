"""Keras metrics for the quality of generated samples: how close they are to real ones, in an extractor's features."""

import sys
from contextlib import nullcontext

from stepkit.base.quiet import quiet_start

with nullcontext() if "tensorflow" in sys.modules else quiet_start():
    from stepkit.metrics.quality import FID, KID, Precision, Recall

__all__ = ["FID", "KID", "Precision", "Recall"]
