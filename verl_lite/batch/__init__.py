"""Rows of responses on numpy, with no padding."""

from verl_lite.batch.batch import Batch
from verl_lite.batch.context import Context, Media
from verl_lite.batch.ragged import Ragged

__all__ = ["Batch", "Context", "Media", "Ragged"]
