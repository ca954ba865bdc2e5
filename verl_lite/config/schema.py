"""The typed config. Names and defaults are verl 0.9.1's wherever verl has the key."""

from datetime import date
from operator import attrgetter
from typing import Annotated, Any, Literal

from pydantic import field_validator

from verl_lite.config.distillation import DistillationConfig
from verl_lite.config.fields import (
    NUMBER_OR_MANY,
    ONE_OR_MANY,
    Count,
    Files,
    Fraction,
    Natural,
    NonNegative,
    Positive,
    References,
    Section,
    key,
)
from verl_lite.config.mix import MapFunctionConfig, SourceConfig
from verl_lite.config.off_policy import ModeConfig, RolloutCorrectionConfig
from verl_lite.config.rewards import RewardConfig
from verl_lite.config.roles import ActorRolloutRefConfig, CriticConfig, KlType, ModelConfig, Towers
from verl_lite.config.sft import SftConfig

Logger = Literal["console", "file", "tensorboard", "wandb", "mlflow"]


class CustomClassConfig(Section):
    path: str | None = key(None, "A Python file with verl's kind of data set class, whose items are rows.")
    name: str | None = key(None, "The name of the class to load.")


class CurriculumConfig(Section):
    class_path: str | None = key(None, "A Python file whose class chooses the training rows, and sees their scores.")
    class_name: str | None = key(None, "The name of the class to load.")
    kwargs: dict[str, Any] = key({}, "Keyword arguments for the sampler's constructor.")


class DataConfig(Section):
    train_files: Files = key(
        ["~/data/rlhf/gsm8k/train.parquet"],
        "Parquet, JSON(L), CSV or TSV files, folders or globs, or `hub://NAME:SPLIT`.",
    )
    val_files: Files | None = key(["~/data/rlhf/gsm8k/test.parquet"], "The validation files; null or [] is none.")
    sources: dict[str, SourceConfig] = key(
        {}, "A weighted mix of tasks by name, in place of `train_files` and `val_files`: see docs/mixes.md."
    )
    train_max_samples: int = key(-1, "Use at most this many training rows; -1 is all.")
    val_max_samples: int = key(-1, "Use at most this many validation rows; -1 is all.")
    prompt_key: str = key("prompt", "The column that holds messages or text.")
    answer_key: str | None = key(None, "A flat table's answer column, in place of `reward_model.ground_truth`.")
    image_key: str = key("images", "The column that holds a row's pictures. A column `image` is read too.")
    use_images: bool | None = key(
        None, "Load the model's vision tower; null does where a row has a picture. Set it if only tools return them."
    )
    mm_processor_kwargs: dict[str, Any] = key({}, "Keyword arguments for the image processor, such as `max_pixels`.")
    max_image_pixels: Count = key(50_000_000, "A picture with more pixels is refused.")
    allow_image_urls: bool = key(False, "Fetch the pictures that rows give as URLs, once, before the run starts.")
    ground_truth_as: Literal["text", "stored"] = key(
        "text", "`text` gives the reward function a number as a string; `stored` gives each value as the file holds it."
    )
    encoding: str | None = key(
        None, "The code page of data files that are not Unicode, such as `gbk`; null detects it."
    )
    max_row_mb: Positive = key(64, "A data file with a larger row than this many MiB is refused.")
    reward_fn_key: str = key("data_source", "The column that chooses the scorer.")
    default_data_source: str = key("default", "The data source of rows that name none.")
    use_chat_template: bool | None = key(
        None, "Null applies the template where the model has one; false feeds prompts as raw text."
    )
    apply_chat_template_kwargs: dict[str, Any] = key({}, "Keyword arguments for the chat template.")
    template_date: str | None = key(
        None, "The date that a chat template prints, as `2025-01-31`; null is the day on which the run first started."
    )
    max_prompt_length: Count = key(512, "The most tokens in a prompt.")
    max_response_length: Count = key(
        512, "The most tokens in a response, or in all turns of an episode and between them."
    )
    filter_overlong_prompts: bool = key(False, "Drop prompts that are too long.")
    truncation: Literal["error", "left", "right", "middle"] = key(
        "error", "Which part of an overlong prompt is cut, where it is not dropped; `error` refuses it."
    )
    train_batch_size: Count = key(1024, "Prompts in one training step.")
    gen_batch_size: Count | None = key(None, "Prompts in one try of dynamic sampling; null is `train_batch_size`.")
    shuffle: bool = key(True, "Visit the training rows in a new order each epoch.")
    seed: Natural | None = key(None, "Seeds the data order; null is `trainer.seed`.")
    map_function: MapFunctionConfig = MapFunctionConfig()
    custom_cls: CustomClassConfig = CustomClassConfig()
    sampler: CurriculumConfig = CurriculumConfig()

    @field_validator("encoding")
    @classmethod
    def _is_a_text_encoding(cls, name: str | None) -> str | None:
        try:
            "".encode(name or "utf-8")
        except LookupError:
            raise ValueError(f"Python knows no text encoding {name!r}; try cp1252, gbk or shift_jis") from None
        return name

    @field_validator("template_date")
    @classmethod
    def _is_a_date(cls, text: str | None) -> str | None:
        return None if text is None else date.fromisoformat(text).isoformat()

    @property
    def max_row_bytes(self) -> int:
        return int(self.max_row_mb * 2**20)


class KlControlConfig(Section):
    type: Literal["fixed", "adaptive"] = key("fixed", "`adaptive` steers the coefficient toward `target_kl`.")
    kl_coef: NonNegative = key(0.001, "The weight of the KL penalty in the reward.")
    target_kl: Positive = key(0.1, "The adaptive controller's target.")
    horizon: Positive = key(10000, "Responses over which the adaptive controller acts.")


class FilterGroupsConfig(Section):
    enable: bool = key(False, "Dynamic sampling: replace groups whose responses all score the same.")
    metric: str = key("reward", "What must vary: `reward`, `score`, or a key that the reward function returns.")
    max_num_gen_batches: int = key(0, "The most tries in one step; 0 or less is one pass over the data, at least 10.")


class AlgorithmConfig(Section):
    adv_estimator: str = key("gae", "`gae` (PPO with a critic), `grpo`, or another from docs/algorithms.md.")
    adv_kwargs: dict[str, Any] = key({}, "The hyperparameters of an estimator that you registered.")
    extra_passes: list[str] = key([], "The pre-flight writes here which per-token inputs your own functions need.")
    gdpo_reward_keys: Annotated[list[str] | None, ONE_OR_MANY] = key(None, "The reward components that `gdpo` adds up.")
    gdpo_reward_weights: Annotated[list[float] | None, NUMBER_OR_MANY] = key(
        None, "The weights of `gdpo_reward_keys`; null is 1 for each."
    )
    gamma: Fraction = key(1.0, "The discount.")
    lam: Fraction = key(1.0, "GAE's lambda.")
    norm_adv_by_std_in_grpo: bool = key(True, "Divide by the group's deviation; false is Dr. GRPO.")
    use_kl_in_reward: bool = key(False, "Subtract the KL from the reference from each token's reward.")
    kl_penalty: KlType = key("kl", "The KL estimator in the reward.")
    kl_ctrl: KlControlConfig = KlControlConfig()
    filter_groups: FilterGroupsConfig = FilterGroupsConfig()
    rollout_correction: RolloutCorrectionConfig = RolloutCorrectionConfig()


class WatchdogConfig(Section):
    warn_after_s: Positive = key(60, "No progress for this long: warn, with stacks.")
    stall_timeout_s: Positive = key(300, "No progress for this long: fail.")
    startup_timeout_s: Positive = key(1800, "The limit with no progress in downloads, loading and saving.")
    cluster_timeout_s: Positive = key(60, "How long to wait for the cluster's nodes and devices.")
    max_nonfinite_updates: Count = key(3, "This many non-finite gradients in a row stop the run.")

    def warning_time(self, limit: float) -> float:
        """A longer limit warns later in proportion, and every limit warns before it fails."""
        return limit * min(self.warn_after_s / self.stall_timeout_s, 0.9)


class ProfilerConfig(Section):
    steps: Annotated[list[int] | None, NUMBER_OR_MANY] = key(None, "Write a torch profiler trace of these steps.")
    save_path: str | None = key(None, "The folder for the traces; null is `profile` in the run folder.")


class RuntimeEnvConfig(Section):
    env_vars: dict[str, Any] = key({}, "Environment variables for the workers, rewards, tools and environments.")

    @property
    def variables(self) -> dict[str, str]:
        return {name: str(value) for name, value in self.env_vars.items() if value is not None}


class RayInitConfig(Section):
    runtime_env: RuntimeEnvConfig = RuntimeEnvConfig()


class RayConfig(Section):
    ray_init: RayInitConfig = RayInitConfig()


class TrainerConfig(Section):
    project_name: str = key("verl_examples", "Names the run, in its folder and in loggers.")
    experiment_name: str = key("gsm8k", "Names the run, in its folder and in loggers.")
    default_local_dir: str = key("checkpoints/${trainer.project_name}/${trainer.experiment_name}", "The run folder.")
    device: Literal["auto", "cpu", "cuda"] = key("auto", "`auto` is `cuda` where a GPU is visible, else `cpu`.")
    precision: Literal["auto", "fp32", "bf16"] = key(
        "auto", "Compute precision; `auto` is fp32 on CPU and bf16 on CUDA. Trained weights are kept in fp32."
    )
    use_triton: bool | None = key(
        None, "Use our Triton kernels, on which compiled layers and CUDA graphs also depend; null uses them on CUDA."
    )
    check_memory: bool = key(True, "Refuse a run that does not fit by estimate; false only warns of it.")
    nnodes: Count = key(1, "The trainer's nodes.")
    n_gpus_per_node: Count | None = key(None, "Workers on each node; null is all visible GPUs, or 1 on CPU.")
    seed: Natural = key(1, "Seeds data order, sampling and initialisation.")
    total_epochs: Count = key(30, "Passes over the training rows.")
    total_training_steps: Count | None = key(None, "The number of steps; null follows `total_epochs`.")
    critic_warmup: Natural = key(0, "The actor is first updated at this step.")
    val_before_train: bool = key(True, "Validate at step 0.")
    val_only: bool = key(False, "Validate and stop.")
    pass_threshold: float = key(1.0, "For pass@k, a response passes where its `acc`, or else its score, reaches this.")
    test_freq: int = key(-1, "Validate every this many steps, and at the last; 0 or less is never.")
    save_freq: int = key(-1, "Save every this many steps, and at the last; 0 or less leaves it to `save_last`.")
    save_last: bool = key(True, "Save the last step even with no `save_freq`; false throws the trained weights away.")
    max_actor_ckpt_to_keep: Natural | None = key(None, "Keep this many checkpoints; null or 0 is all.")
    best_checkpoint_metric: str | None = key(None, "Also keep the checkpoint at which this validation metric is best.")
    best_checkpoint_mode: Literal["max", "min"] = key("max", "Whether the best is the highest or the lowest.")
    resume_mode: Literal["auto", "disable", "resume_path"] = key("auto", "`auto` resumes from the run folder.")
    resume_from_path: str | None = key(None, "The `global_step_N` folder for `resume_path`.")
    max_restarts: Natural = key(0, "Restarts from the last checkpoint after a worker failure.")
    max_skipped_share: Fraction = key(
        0.5, "A prompt whose responses are all skipped is replaced, until this share of the recent prompts has been."
    )
    logger: Annotated[list[Logger], ONE_OR_MANY] = key(["console"], "Where metrics go besides metrics.jsonl.")
    log_val_generations: Natural = key(0, "Validation samples sent to the loggers.")
    rollout_data_dir: str | None = key(None, "Write each step's responses to `<step>.jsonl` here.")
    validation_data_dir: str | None = key(None, "Write each validation's responses to `<step>.jsonl` here.")
    v1: ModeConfig = ModeConfig()

    @property
    def world_size(self) -> int:
        return self.nnodes * (self.n_gpus_per_node or 1)


class Config(Section):
    data: DataConfig = DataConfig()
    actor_rollout_ref: ActorRolloutRefConfig = ActorRolloutRefConfig()
    critic: CriticConfig = CriticConfig()
    reward: RewardConfig = RewardConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    distillation: DistillationConfig = DistillationConfig()
    sft: SftConfig = SftConfig()
    trainer: TrainerConfig = TrainerConfig()
    global_profiler: ProfilerConfig = ProfilerConfig()
    watchdog: WatchdogConfig = WatchdogConfig()
    ray_kwargs: RayConfig = RayConfig()
    _references: References = References()

    @property
    def references(self) -> References:
        return self._references

    @property
    def env_vars(self) -> dict[str, str]:
        return self.ray_kwargs.ray_init.runtime_env.variables

    @property
    def uses_critic(self) -> bool:
        return self.algorithm.adv_estimator == "gae" and not (self.distillation.is_alone or self.only_evaluates)

    @property
    def uses_reference(self) -> bool:
        has_kl_term = self.algorithm.use_kl_in_reward or self.actor_rollout_ref.actor.use_kl_loss
        return has_kl_term or "ref_log_probs" in self.algorithm.extra_passes

    @property
    def kept_width(self) -> int:
        """Distillation keeps the whole vocabulary. A teacher must be able to object where one token alone was kept."""
        return 0 if self.distillation.enabled else self.actor_rollout_ref.rollout.kept_width

    @property
    def towers(self) -> Towers:
        """What becomes of the vision tower in a model that is trained."""
        if not self.data.use_images:
            return "removed"
        return "frozen" if self.actor_rollout_ref.actor.freeze_vision_tower else "trained"

    @property
    def only_evaluates(self) -> bool:
        """With no training rows, the rules of training do not apply."""
        return self.trainer.val_only and not self.data.train_files

    @property
    def teacher_sources(self) -> dict[str, ModelConfig]:
        trusts = self.actor_rollout_ref.model.trust_remote_code
        teachers = self.distillation.teachers
        return {name: ModelConfig(path=str(one.model_path), trust_remote_code=trusts) for name, one in teachers.items()}

    @property
    def data_seed(self) -> int:
        return self.trainer.seed if self.data.seed is None else self.data.seed

    @property
    def rollout_layout(self) -> tuple[int, int]:
        """The nodes on which the rollout runs, and its workers on each."""
        trainer = self.trainer
        rollout = self.actor_rollout_ref.rollout
        if not trainer.v1.is_separate:
            return trainer.nnodes, trainer.n_gpus_per_node or 1
        return rollout.nnodes or 1, rollout.n_gpus_per_node or trainer.n_gpus_per_node or 1

    @property
    def most_workers_on_a_node(self) -> int:
        return (self.trainer.n_gpus_per_node or 1) + self.trainer.v1.is_separate * self.rollout_layout[1]

    @property
    def max_sequence_length(self) -> int:
        if self.sft.enable:
            return self.sft.max_length
        return self.data.max_prompt_length + self.data.max_response_length

    @property
    def length_keys(self) -> str:
        """The settings behind `max_sequence_length`, for messages."""
        if self.sft.enable:
            return f"data.max_length={self.sft.max_length}"
        data = self.data
        return f"data.max_prompt_length={data.max_prompt_length} + data.max_response_length={data.max_response_length}"

    @property
    def has_val_rows(self) -> bool:
        return any(one.data.val_files for one in self.by_source().values())

    def by_source(self) -> dict[str, "Config"]:
        """For each source of a mix, the config of a run on it alone. Any other run is one source, with no name."""
        if not self.data.sources:
            return {"": self}
        configs = {}
        for name, source in self.data.sources.items():
            values: dict[str, Any] = {"data.sources": {}, "data.default_data_source": name}
            for dotted, value in source.overrides().items():
                inherited = attrgetter(dotted)(self)
                adds_arguments = value and isinstance(inherited, dict)
                values[dotted] = inherited | value if adds_arguments else value
            if source.max_response_length:
                limit = min(source.max_response_length, self.reward.reward_kwargs.max_resp_len)
                values["reward.reward_kwargs.max_resp_len"] = limit
            if self.only_evaluates:
                values["data.train_files"] = []
            configs[name] = self.with_values(values)
        return configs

    def with_values(self, values: dict[str, Any]) -> "Config":
        """A copy with these dotted keys replaced. Keys that follow them keep the values they have."""
        tree = self.model_dump(exclude_unset=True)
        for dotted, value in values.items():
            *parents, leaf = dotted.split(".")
            section = tree
            for parent in parents:
                section = section.setdefault(parent, {})
            section[leaf] = value
        return Config.model_validate(tree).with_references(self._references)

    def with_references(self, references: References) -> "Config":
        copy = self.model_copy()
        copy._references = references
        return copy
