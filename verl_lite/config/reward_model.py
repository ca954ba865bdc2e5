"""The schema of the reward model, which is a classifier or a judge."""

from typing import Annotated, Literal

from pydantic import Field

from verl_lite.config.fields import Count, NonNegative, Section, Share, follows, key
from verl_lite.config.roles import (
    BUDGET,
    CHOSEN,
    DYNAMIC,
    EXPERTS,
    GLOBAL_MICRO,
    LOCAL_MICRO,
    FsdpConfig,
    ModelConfig,
    PretrainedConfig,
    RolloutConfig,
)


class JudgeRolloutConfig(Section):
    prompt_length: Count = key(2048, "With `response_length`, the judge's context.")
    response_length: Count = key(2048, "The most tokens in one of the judge's replies.")
    temperature: NonNegative = key(1.0, "For a request to the judge that sets none; 0 decodes greedily.")
    top_k: Annotated[int, Field(ge=-1)] = key(-1, "For a request to the judge that sets none; -1 or 0 is all.")
    top_p: Share = key(1.0, "For a request to the judge that sets none.")
    do_sample: bool = key(True, "False decodes greedily where a request to the judge sets no temperature.")
    max_num_seqs: Count = key(256, "The most replies that one of the judge's engines decodes at once.")
    max_num_batched_tokens: Count = key(8192, "The most prompt tokens in one of the judge's forward passes.")
    gpu_memory_utilization: Share = key(0.85, "The most of each GPU that the judge takes while it is at work.")

    @property
    def engine(self) -> RolloutConfig:
        """With no CUDA graphs, a judge that sleeps keeps nothing on the device."""
        own = self.model_dump(include={"max_num_seqs", "max_num_batched_tokens", "gpu_memory_utilization"})
        return RolloutConfig(name="hf", enforce_eager=True, **own)

    @property
    def context(self) -> int:
        return self.prompt_length + self.response_length


class RewardModelConfig(Section):
    enable: bool = key(False, "Load a sequence classifier that scores responses, or a language model as a judge.")
    generative: bool | None = key(
        None, "Whether the model is a judge that reward functions call; null goes by the model's architecture."
    )
    model_path: str | None = key(
        None, "The reward model's folder or hub name. It brings its own tokenizer and chat template."
    )
    trust_remote_code: bool = key(False, "Allow the model's and tokenizer's own code to run.")
    label: int | str = key(-1, "Which logit is the score, by index or label name; -1 is the last.")
    output: Literal["logit", "probability"] = key("logit", "Whether the score is the label's logit or its probability.")
    add_rule_reward: bool | None = key(
        None, "Add the reward function's score; null adds it where `custom_reward_function.path` is set."
    )
    max_length: Count | None = key(None, "Longer inputs lose their start; null is the model's context.")
    micro_batch_size: int | None = key(None, GLOBAL_MICRO)
    micro_batch_size_per_gpu: int | None = key(None, LOCAL_MICRO)
    use_dynamic_bsz: bool = follows("critic.use_dynamic_bsz", False, DYNAMIC)
    forward_max_token_len_per_gpu: Count = follows("critic.forward_max_token_len_per_gpu", 32768, BUDGET)
    expert_parallel_size: Count = key(1, EXPERTS + CHOSEN)
    fsdp: FsdpConfig = FsdpConfig()
    rollout: JudgeRolloutConfig = JudgeRolloutConfig()

    @property
    def judges(self) -> bool:
        return self.enable and bool(self.generative)

    @property
    def classifies(self) -> bool:
        return self.enable and not self.generative

    @property
    def source(self) -> PretrainedConfig:
        return PretrainedConfig(path=self.model_path or "", trust_remote_code=self.trust_remote_code)

    @property
    def as_a_judge(self) -> ModelConfig:
        """A judge is built as the policy is, with its output layer."""
        return ModelConfig(**self.source.model_dump())
