"""The text that opens a model's reasoning and the text that closes it, in each family."""

# Models also write these closings without the opening.
REASONING = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",  # Mistral
    "<|channel>thought": "<channel|>",  # Gemma 4
}
# These families close every message alike, so a closing counts only after its opening.
MESSAGES = {
    "to=self<|message|>": "<|eom|>",  # Muse
    "<|content_thinking|>": "<|end_message|>",  # Inkling
}
# gpt-oss reasons on one channel, and replies on another.
ANALYSIS_CHANNEL = "<|channel|>analysis<|message|>"
FINAL_CHANNEL = "<|channel|>final<|message|>"
