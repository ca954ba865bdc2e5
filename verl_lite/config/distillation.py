"""The schema of on-policy distillation."""

from typing import Literal

from verl_lite.config.fields import Count, NonNegative, Positive, Section, follows, key

LOSS = "distillation.distillation_loss"
TOP_K = "forward_kl_topk"


class TeacherConfig(Section):
    key: str | None = None
    model_path: str | None = None


class DistillationLossConfig(Section):
    loss_mode: Literal["kl", "k1", "abs", "mse", "k2", "low_var_kl", "k3", "forward_kl_topk"] = key(
        "k3", "A KL estimator on the sampled token, or the forward KL over the teacher's likeliest tokens."
    )
    topk: Count | None = key(32, "How many tokens `forward_kl_topk` covers.")
    use_task_rewards: bool = key(
        True, "Add the distillation term to the usual loss; false trains on the teacher alone."
    )
    distillation_loss_coef: NonNegative = key(1.0, "The distillation term's weight beside the usual loss.")
    loss_max_clamp: Positive | None = key(
        None, "Each token's distillation term is held within this bound, on both sides."
    )
    log_prob_min_clamp: float | None = key(None, "`forward_kl_topk` raises lower log-probs to this value.")
    use_policy_gradient: bool = key(False, "Use the negated distillation term as PPO's advantage; false minimises it.")
    policy_loss_mode: Literal["vanilla"] = key("vanilla", "The loss that `use_policy_gradient` uses.")
    clip_ratio: NonNegative = key(0.2, "The clip range of the loss that `use_policy_gradient` uses.")
    clip_ratio_low: NonNegative = follows(f"{LOSS}.clip_ratio", 0.2, "The clip range below 1.")
    clip_ratio_high: NonNegative = follows(f"{LOSS}.clip_ratio", 0.2, "The clip range above 1.")


class DistillationConfig(Section):
    enabled: bool = key(False, "Train toward a teacher's probabilities on the policy's own samples.")
    teacher_models: dict[str, TeacherConfig] = key(
        {},
        "Each teacher's `model_path`, under a name such as `teacher_model`. Where there are several, each has a `key`.",
    )
    teacher_key: str = key("data_source", "The column whose value chooses among several teachers, by their `key`.")
    distillation_loss: DistillationLossConfig = DistillationLossConfig()

    @property
    def teachers(self) -> dict[str, TeacherConfig]:
        """verl's own files list an empty `teacher_model`, which does not count."""
        return {name: one for name, one in self.teacher_models.items() if one.model_path and self.enabled}

    @property
    def is_alone(self) -> bool:
        return self.enabled and not self.distillation_loss.use_task_rewards
