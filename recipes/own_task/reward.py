def compute_score(solution_str: str, ground_truth: str) -> float:
    """The right answer, in as few words as possible."""
    return (ground_truth in solution_str) / max(len(solution_str.split()), 1)
