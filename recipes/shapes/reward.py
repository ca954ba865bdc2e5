"""1 for the right digit alone. A sentence earns nothing, and neither does a reply that does not stop."""


def compute_score(solution_str: str, ground_truth: str, extra_info: dict) -> float:
    return float(solution_str.strip(" .") == ground_truth and not extra_info["truncated"])
