"""The schema of rewards."""

from typing import Annotated, Any, Literal

from verl_lite.config.fields import NUMBER_OR_MANY, Count, Natural, NonNegative, Positive, Section, follows, key
from verl_lite.config.reward_model import RewardModelConfig


class RewardFunctionConfig(Section):
    path: str | None = key(None, "A Python file whose function replaces the built-in scorers.")
    name: str | list[str] = key("compute_score", "The reward function in `path`, or several whose scores are added up.")
    weights: Annotated[list[float] | None, NUMBER_OR_MANY] = key(None, "Each function's weight; null is 1 for each.")
    reward_kwargs: dict[str, Any] = key({}, "Keyword arguments for each reward function that takes them.")

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name,) if isinstance(self.name, str) else tuple(self.name)


class RewardManagerConfig(Section):
    name: Literal["naive", "prime", "dapo", "gdpo", "batch", "group"] = key(
        "naive",
        "`batch` calls the function once with lists, and `group` once for each prompt's responses. The others call it "
        "for each response.",
    )


class OverlongConfig(Section):
    enable: bool = key(False, "DAPO's penalty for responses that near the length limit.")
    len: Natural = key(0, "The overlong penalty grows over this many last tokens.")
    penalty_factor: NonNegative = key(1.0, "The overlong penalty at the length limit.")


class RewardShapingConfig(Section):
    max_resp_len: Count = follows("data.max_response_length", 512, "The limit for the overlong penalty.")
    overlong_buffer_cfg: OverlongConfig = OverlongConfig()


class RewardConfig(Section):
    timeout_s: Positive = key(60, "The limit for one call of the reward function.")
    on_error: Literal["fail", "skip"] = key("fail", "`skip` leaves a response with no score out, and counts it.")
    num_workers: Natural = key(8, "The most reward processes; 0 runs the function in the driver, for a debugger.")
    max_concurrency: Count | None = key(None, "The most calls at once, over all processes; null is 128 in each.")
    use_threads: bool = key(False, "Let the calls of a plain function overlap in threads, as an `async def`'s do.")
    max_retries: Natural = key(0, "How often a call that raised, hung or crashed is made again.")
    retry_backoff_s: NonNegative = key(1.0, "The wait before the first retry. It doubles each time, up to a minute.")
    keep_special_tokens: bool = key(False, "Show the reward a response's special tokens, such as `<think>`.")
    custom_reward_function: RewardFunctionConfig = RewardFunctionConfig()
    reward_manager: RewardManagerConfig = RewardManagerConfig()
    reward_kwargs: RewardShapingConfig = RewardShapingConfig()
    reward_model: RewardModelConfig = RewardModelConfig()

    @property
    def adds_function_score(self) -> bool:
        """Whether the reward function's score is part of the reward."""
        if not self.reward_model.classifies:
            return True
        chosen = self.reward_model.add_rule_reward
        return self.custom_reward_function.path is not None if chosen is None else chosen
