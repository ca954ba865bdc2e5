"""The least time in which this machine could do a phase's products and read its bytes."""

import time

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from verl_lite.attention.traits import head_size
from verl_lite.models.flops import product_rate

# AdamW reads a weight, its gradient and two moments, and writes three of them, in fp32.
OPTIMIZER_BYTES_A_WEIGHT = 7 * 4


def bandwidth(device):
    """In bytes a second, for reading far more than the caches hold."""
    values = torch.ones(1 << 28, device=device)
    seconds = []
    for _ in range(5):
        start = time.perf_counter()
        values.sum().item()
        seconds.append(time.perf_counter() - start)
    return values.nbytes / min(seconds)


class Roofline:
    def __init__(self, model):
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        # The repeats take seconds, because a shared machine can run at half its speed for a moment.
        self.flops = product_rate(device, dtype, repeats=1000)
        self.bandwidth = bandwidth(device)
        config = AutoConfig.from_pretrained(model)
        with torch.device("meta"):
            empty = AutoModelForCausalLM.from_config(config)
        self._weights = empty.num_parameters()
        self._layers = empty.num_parameters(exclude_embeddings=True)
        self._output = config.vocab_size * config.hidden_size
        self._width = dtype.itemsize
        self._kv_bytes = 2 * config.num_hidden_layers * config.num_key_value_heads * head_size(config) * self._width

    def generation(self, workload, prefilled, generated):
        """A decode step takes the longer of its products and its weights' bytes, and then reads the KV cache.

        The cache grows evenly to all the tokens that were computed, but the first prompts are there from the start.
        """
        steps = workload.turns * workload.new_tokens
        decoded = self._layers + self._output
        decoding = max(2 * decoded * generated / self.flops, steps * decoded * self._width / self.bandwidth)
        mean_cached = generated / 2 + (prefilled if workload.turns == 1 else prefilled / 2)
        reading = 0 if workload.forgets else steps * mean_cached * self._kv_bytes / self.bandwidth
        return 2 * self._layers * prefilled / self.flops + decoding + reading

    def update(self, seconds_of_products):
        return seconds_of_products + self._weights * OPTIMIZER_BYTES_A_WEIGHT / self.bandwidth
