"""For `external_lib`: the file `syncing` lies in the run folder while the trainer sends its weights."""

from functools import wraps
from pathlib import Path

from verl_lite.workers.sync import WeightSender


@wraps(WeightSender.send)
def send(sender, send=WeightSender.send):
    (marker := Path(sender.config.trainer.default_local_dir, "syncing")).touch()
    try:
        return send(sender)
    finally:
        marker.unlink(missing_ok=True)


WeightSender.send = send
