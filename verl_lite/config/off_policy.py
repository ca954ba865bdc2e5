"""The schema of asynchronous training, and of the corrections for samples that other weights drew."""

from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, field_validator

from verl_lite.config.fields import Count, NonNegative, Section, key

MODE = "trainer.v1.trainer_mode"
CORRECTION = "algorithm.rollout_correction"
REJECTION_RULES = (
    *(f"{level}_k{order}" for level in ("token", "seq_sum", "seq_mean") for order in (1, 2, 3)),
    "seq_max_k2",
    "seq_max_k3",
)


class Bounds(NamedTuple):
    lower: float | None
    upper: float

    @classmethod
    def parse(cls, text: str | float) -> "Bounds":
        """'0.5_2' -> (0.5, 2.0), and '2' -> (None, 2.0)."""
        lower, separator, upper = str(text).rpartition("_")
        try:
            bounds = cls(float(lower) if separator else None, float(upper))
        except ValueError:
            raise ValueError(f"{text!r} is neither a number nor two numbers as lower_upper") from None
        if not (0 < bounds.upper < float("inf") and (bounds.lower is None or 0 < bounds.lower < bounds.upper)):
            raise ValueError(f"{text!r} must be positive and finite, with any lower bound below the upper one")
        return bounds


class RejectionRule(NamedTuple):
    """`seq_mean_k3` has the level `seq_mean` and the estimator `k3`."""

    level: str
    estimator: str
    bounds: Bounds


def _number_if_it_is_one(value: Any) -> Any:
    bounds = Bounds.parse(value)
    return bounds.upper if bounds.lower is None else value


class RolloutCorrectionConfig(Section):
    rollout_is: Literal["token", "sequence"] | None = key(
        None, "Weight the loss by trainer / rollout probability. Where samples can be stale, the default is `token`."
    )
    rollout_is_threshold: Annotated[float | str, BeforeValidator(_number_if_it_is_one)] = key(
        2.0, "Weights are truncated at this number. With `lower_upper`, a weight outside those bounds becomes 0."
    )
    rollout_is_batch_normalize: bool = key(False, "Scale the weights to a mean of 1.")
    rollout_rs: str | None = key(
        None, "Reject tokens or responses that fail any of these rules, such as `'token_k1,seq_max_k2'`."
    )
    rollout_rs_threshold: float | str | None = key(
        None, "The bound of each rule, or one for all, such as `'0.6_1.6,2.5'`."
    )
    bypass_mode: bool = key(False, "The rollout's log-probs serve as the old log-probs.")
    loss_type: Literal["ppo_clip", "reinforce"] = key(
        "ppo_clip", "In bypass mode, `reinforce` replaces the clipped loss with the weighted policy gradient."
    )

    @field_validator("rollout_rs")
    @classmethod
    def _names_known_rules(cls, names: str | None) -> str | None:
        if names is None:
            return None
        for name in _items(names):
            if name not in REJECTION_RULES:
                raise ValueError(f"{name!r} is not one of {', '.join(REJECTION_RULES)}")
        return names

    @property
    def reinforces(self) -> bool:
        return self.bypass_mode and self.loss_type == "reinforce"

    @property
    def weights_the_loss(self) -> bool:
        """In bypass mode, PPO's own ratio is already the one to the rollout."""
        return self.rollout_is is not None and (self.reinforces or not self.bypass_mode)

    @property
    def compares_log_probs(self) -> bool:
        return self.weights_the_loss or self.rollout_rs is not None

    def rejection_rules(self) -> list[RejectionRule]:
        """Raises a ValueError where the thresholds do not suit the rules."""
        if self.rollout_rs is None:
            return []
        if self.rollout_rs_threshold is None:
            raise ValueError(f"{CORRECTION}.rollout_rs needs a threshold")
        names = _items(self.rollout_rs)
        thresholds = _items(str(self.rollout_rs_threshold))
        if len(thresholds) not in (1, len(names)):
            raise ValueError(f"there are {len(thresholds)} thresholds for {len(names)} rule(s)")
        return list(map(_rule, names, thresholds * len(names)))


def _items(text: str) -> list[str]:
    return [item.strip() for item in text.split(",")]


def _rule(name: str, threshold: str) -> RejectionRule:
    (level, _, estimator) = name.rpartition("_")
    bounds = Bounds.parse(threshold)
    if estimator != "k1" and bounds.lower is not None:
        raise ValueError(f"{name} takes an upper bound alone, not {threshold}")
    if estimator == "k1" and bounds.lower is None:
        if bounds.upper <= 1:
            raise ValueError(f"{name} bounds a ratio, so {threshold} must be above 1, or be lower_upper in quotes")
        bounds = Bounds(1 / bounds.upper, bounds.upper)
    return RejectionRule(level, estimator, bounds)


class AheadConfig(Section):
    num_warmup_batches: NonNegative = key(1, "Batches that are generated ahead of training. It may be a fraction.")


class SeparateAsyncConfig(AheadConfig):
    parameter_sync_step: Count | None = key(
        None, "Mini-batches between two weight syncs, which must make whole steps; null is one step."
    )


class StalenessConfig(Section):
    max_off_policy_threshold: Count | None = key(
        8, "A step trains on no token from weights this many steps old, or older; null is no bound."
    )
    max_off_policy_strategy: Literal["wait", "drop"] = key(
        "wait", "`wait` holds a step for a group that would become too old; `drop` replaces that group."
    )


class ModeConfig(Section):
    trainer_mode: Literal["sync", "colocate_async", "separate_async"] = key(
        "sync", "Whether generation runs ahead of training, and on which devices: see docs/async.md."
    )
    colocate_async: AheadConfig = AheadConfig()
    separate_async: SeparateAsyncConfig = SeparateAsyncConfig()
    sampler: StalenessConfig = StalenessConfig()

    @property
    def is_async(self) -> bool:
        return self.trainer_mode != "sync"

    @property
    def is_separate(self) -> bool:
        return self.trainer_mode == "separate_async"

    @property
    def batches_ahead(self) -> float:
        return getattr(self, self.trainer_mode).num_warmup_batches if self.is_async else 0
