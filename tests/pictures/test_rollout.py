"""The built-in rollout and the trainer on sequences with pictures, token by token."""

import numpy as np
import pytest
import torch

from tests import plain
from tests.pictures.families import PICTURE_TOKEN, noise, stock_log_probs
from tests.rollout.engines import CPU, weights_of
from verl_lite.batch import Batch, Context, Ragged
from verl_lite.batch.batch import media_column
from verl_lite.config.plan import PassPlan
from verl_lite.config.roles import ModelConfig, RolloutConfig
from verl_lite.data.processor import Processor
from verl_lite.engine.engine import Engine, EngineSpec
from verl_lite.engine.heads import PolicyHead
from verl_lite.rollout.hf.engine import HfRollout
from verl_lite.rollout.interface import LOG_PROBS, Request, Sampling, generate
from verl_lite.utils.pictures import Picture, bytes_of_image


def context_with(processor, *parts):
    """A number stands for the picture of that seed."""
    pictures = [Picture.of(bytes_of_image(noise(part)), 10**6) for part in parts if isinstance(part, int)]
    text = "".join(part if isinstance(part, str) else processor.placeholder for part in parts)
    tokens = processor._stock.tokenizer.encode(processor.expanded(text, pictures), add_special_tokens=False)
    return Context(np.array(tokens, np.int32), processor.media_in(tokens, pictures))


def rollout_with_tower(folder, packs=True, **settings):
    processor = Processor(str(folder), {})
    source, weights = ModelConfig(path=str(folder)), weights_of(plain.load(folder))
    return HfRollout(source, RolloutConfig(**settings), CPU, 256, weights, packs, processor=processor), processor


@torch.no_grad()
def assert_stock_log_probs(model, request, done):
    images = [item.picture.open() for item in request.prompt.media]
    expected = stock_log_probs(model, request.prompt.tokens.tolist(), done.tokens.tolist(), images)
    np.testing.assert_allclose(done.columns[LOG_PROBS], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "packs"), [("Qwen3-VL", True), ("Qwen3.5", True), ("Qwen3.5", False), ("Gemma 3", True)]
)
def test_no_cache_serves_another_picture_or_an_older_tower(name, packs, vision_model):
    model = plain.load(vision_model(name))
    rollout, processor = rollout_with_tower(vision_model(name), packs)
    prompts = [context_with(processor, "Look ", seed, " now") for seed in (0, 1, 0)]
    prompts += [context_with(processor, "Look ", 0, " and at ", 1, "!"), context_with(processor, "Look away")]
    requests = [Request(row, prompt, Sampling(3), row, keep_cache=True) for row, prompt in enumerate(prompts)]
    for version in (1, 2):
        for some in (requests[:3], requests[3:]):  # The later ones find their first picture in the cache.
            for request, done in zip(some, generate(rollout, some), strict=True):
                assert_stock_log_probs(model, request, done)
        for weight_name, weight in model.state_dict().items():
            if "patch_embed" in weight_name:
                weight.neg_()
        rollout.load_weights(weights_of(model), version)


def test_a_placeholder_that_the_model_samples_is_a_token_like_any_other(vision_model):
    folder = vision_model("Qwen2.5-VL")
    rollout, processor = rollout_with_tower(folder)
    prompt = context_with(processor, "Look ", 0, " now")
    (done,) = generate(rollout, [Request(0, prompt.followed_by(np.array([PICTURE_TOKEN])), Sampling(3), 0)])

    spec = EngineSpec(
        PolicyHead, ModelConfig(path=str(folder)), CPU, torch.float32, towers="frozen", processor=processor
    )
    columns = {"prompt_ids": [prompt.tokens], "response_ids": [np.r_[PICTURE_TOKEN, done.tokens]]}
    columns = {name: Ragged.from_rows(rows) for name, rows in columns.items()}
    batch = Batch(columns | {"prefix": np.zeros(1, int), "media": media_column([prompt.media])})
    trainers = Engine(spec).forward(batch, PassPlan(max_rows=1))["log_probs"].values[1:]

    with torch.no_grad():
        response = [PICTURE_TOKEN, *done.tokens.tolist()]
        expected = stock_log_probs(plain.load(folder), prompt.tokens.tolist(), response, [noise(0)])[1:]
    np.testing.assert_allclose([trainers, done.columns[LOG_PROBS]], [expected, expected], atol=1e-5)
