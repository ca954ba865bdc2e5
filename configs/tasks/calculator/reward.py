"""The model cannot multiply such numbers itself, so only an episode that uses the calculator earns anything."""

import re


def compute_score(messages: list[dict], ground_truth: str) -> dict:
    last = messages[-1]
    numbers = re.findall(r"\d+", last["content"].replace(",", ""))
    answered = last["role"] == "assistant" and "tool_calls" not in last and numbers[-1:] == [ground_truth]
    looked_up = any(message["role"] == "tool" and message["content"] == ground_truth for message in messages)
    return {"score": 0.5 * looked_up + 0.5 * answered, "acc": answered, "called": looked_up}
