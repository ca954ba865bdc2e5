"""The quick start's reward: half for ending on the right sum, and all of it for also stopping there."""

import re


def compute_score(solution_str: str, ground_truth: str, extra_info: dict) -> dict[str, float]:
    numbers = re.findall(r"-?\d+", solution_str)
    right = bool(numbers) and numbers[-1] == ground_truth
    stopped = not extra_info["truncated"]
    return {"score": right * (1.0 if stopped else 0.5), "right": right, "stopped": stopped}
