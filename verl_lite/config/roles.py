"""The schema of the roles around the policy: actor, rollout, reference and critic."""

from typing import Annotated, Any, Literal

from pydantic import Field

from verl_lite.config.fields import (
    ONE_OR_MANY,
    Count,
    Fraction,
    Natural,
    NonNegative,
    Positive,
    Section,
    Share,
    follows,
    key,
)
from verl_lite.config.multi_turn import MultiTurnConfig

Aggregation = Literal["token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"]
KlType = Literal[
    "kl", "k1", "abs", "mse", "k2", "low_var_kl", "k3", "kl+", "k1+", "abs+", "mse+", "k2+", "low_var_kl+", "k3+"
]

ACTOR = "actor_rollout_ref.actor"
DEFAULT_MODEL = "~/models/deepseek-llm-7b-chat"
GLOBAL_MICRO = "Sequences in one micro-batch, over all ranks."
LOCAL_MICRO = "The most sequences in one micro-batch on one rank."
FOR_VALUES = "It is for the pass that computes values; null follows the update's."
DYNAMIC = "Cut micro-batches by the token budget even where a micro-batch size is set."
BUDGET = "The most tokens in one micro-batch on one device."
CHOSEN = " On CUDA it is chosen from the GPU's memory unless you set it."
EXPERTS = "Ranks that the experts of a mixture are spread over, so that tokens travel and not weights."
RECOMPUTE = "Recompute each layer in the backward pass to save memory." + CHOSEN
COMPILE = "Compile this role's layers; null compiles them on CUDA only."
STANDALONE_SHARE = 0.85
ULYSSES = "Ranks that share each sequence."


Towers = Literal["removed", "frozen", "trained"]


class OptimConfig(Section):
    lr: NonNegative = key(1e-6, "AdamW's peak learning rate.")
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(ge=0, lt=1)]] = key(
        (0.9, 0.999), "AdamW's betas."
    )
    weight_decay: NonNegative = key(0.01, "AdamW's weight decay.")
    clip_grad: Positive = key(1.0, "The largest gradient norm.")
    lr_warmup_steps: int = key(-1, "Training steps of linear warm-up; 0 or less uses the ratio.")
    lr_warmup_steps_ratio: Fraction = key(0.0, "Warm-up as a share of all training steps.")
    lr_scheduler_type: Literal["constant", "cosine"] = key("constant", "The schedule after warm-up.")
    min_lr_ratio: Fraction = key(0.0, "Where the cosine ends, as a share of `lr`.")
    num_cycles: Positive = key(0.5, "Cosine periods in the run.")


class CriticOptimConfig(OptimConfig):
    lr: NonNegative = key(1e-5, "AdamW's peak learning rate.")


class FsdpConfig(Section):
    fsdp_size: int = key(-1, "Ranks that one copy of the model is sharded over; -1 is all of them.")
    param_offload: bool = key(False, "Keep parameters in host memory between this role's phases.")
    optimizer_offload: bool = key(False, "Keep optimizer state in host memory; a step fetches it piece by piece.")
    offload_policy: bool = key(
        False,
        "Keep parameters, gradients and optimizer state in host memory, fetch one layer at a time, and step on the "
        "CPU. It takes the place of `param_offload` and `optimizer_offload`.",
    )
    reshard_after_forward: bool = key(True, "Free each layer's gathered weights after its forward pass.")
    keep_gathered: bool | None = key(
        None,
        "Gather and cast weights, and reduce gradients, once for all the micro-batches of a pass. It takes a whole "
        "model and gradient on each rank. Null does so on one rank, and on CUDA wherever that fits, unless "
        "`offload_policy` is set.",
    )

    def keeps_gathered(self, world_size: int) -> bool:
        if self.keep_gathered is None:
            return world_size == 1 and not self.offload_policy
        return self.keep_gathered

    def shards(self, world_size: int) -> int:
        return self.fsdp_size if 0 < self.fsdp_size < world_size else world_size


class CompiledFsdpConfig(FsdpConfig):
    use_torch_compile: bool | None = key(None, "Compile this role's layers, unless the role's own key says false.")


class PretrainedConfig(Section):
    path: str = key(DEFAULT_MODEL, "A model folder or a name on the Hugging Face hub.")
    trust_remote_code: bool = key(False, "Allow the model's and tokenizer's own code to run.")
    override_config: dict[str, Any] = key({}, "Values that replace those in the model's config.json.")


class ModelConfig(PretrainedConfig):
    tokenizer_path: str | None = key(None, "The tokenizer, where it is not beside the model.")
    custom_chat_template: str | None = key(None, "A Jinja chat template that replaces the tokenizer's.")
    external_lib: str | None = key(None, "A module that every worker imports before it touches its device.")
    enable_gradient_checkpointing: bool = key(True, RECOMPUTE)
    lora_rank: Natural = key(0, "Train a LoRA adapter of this rank; 0 trains every weight.")
    lora_alpha: Positive = key(16, "LoRA's scale is alpha / rank.")
    target_modules: str | list[str] = key("all-linear", "The modules that LoRA adapts.")
    exclude_modules: str | list[str] | None = key(None, "Modules that LoRA leaves alone.")
    lora_adapter_path: str | None = key(None, "Continue training this adapter.")

    @property
    def uses_lora(self) -> bool:
        return self.lora_rank > 0 or self.lora_adapter_path is not None


class PolicyLossConfig(Section):
    loss_mode: str = key("vanilla", "`vanilla`, another loss from docs/algorithms.md, or one that you registered.")
    loss_kwargs: dict[str, Any] = key({}, "The hyperparameters of a loss that you registered.")
    clip_cov_ratio: Fraction = key(0.0002, "The share of a mini-batch's tokens that `clip_cov` leaves out.")
    clip_cov_lb: float = key(1.0, "`clip_cov` chooses among the tokens whose covariance is above this.")
    clip_cov_ub: float = key(5.0, "`clip_cov` chooses among the tokens whose covariance is below this.")
    kl_cov_ratio: Fraction = key(0.0002, "The share of a mini-batch's tokens that `kl_cov` penalises.")
    ppo_kl_coef: NonNegative = key(0.1, "The weight of `kl_cov`'s penalty.")


class CheckpointConfig(Section):
    save_contents: Annotated[list[Literal["model", "optimizer", "extra", "hf_model"]], ONE_OR_MANY] = key(
        ["model", "optimizer", "extra"],
        "`hf_model` adds a transformers folder. Weights, optimizer and run state are always saved.",
    )


class RouterReplayConfig(Section):
    mode: Literal["R3", "disabled"] = key(
        "R3", "`R3`: in a mixture of experts, each token trains on the experts that the rollout sent it to."
    )


class ActorConfig(Section):
    ppo_mini_batch_size: Count = key(256, "Prompts in one optimizer update.")
    ppo_micro_batch_size: int | None = key(None, GLOBAL_MICRO)
    ppo_micro_batch_size_per_gpu: int | None = key(None, LOCAL_MICRO)
    use_dynamic_bsz: bool = key(False, DYNAMIC)
    ppo_max_token_len_per_gpu: Count = key(16384, BUDGET + CHOSEN)
    ulysses_sequence_parallel_size: Count = key(1, ULYSSES)
    use_torch_compile: bool | None = key(None, COMPILE)
    expert_parallel_size: Count = key(1, EXPERTS + CHOSEN)
    router_replay: RouterReplayConfig = RouterReplayConfig()
    freeze_vision_tower: bool = key(False, "With pictures, train only the language model, in the critic too.")
    ppo_epochs: Count = key(1, "Passes over each step's responses.")
    shuffle: bool = key(False, "Draw new mini-batches for each pass.")
    clip_ratio: NonNegative = key(0.2, "PPO's clip range.")
    clip_ratio_low: NonNegative = follows(f"{ACTOR}.clip_ratio", 0.2, "The clip range below 1.")
    clip_ratio_high: NonNegative = follows(f"{ACTOR}.clip_ratio", 0.2, "The clip range above 1.")
    clip_ratio_c: Annotated[float, Field(gt=1)] = key(3.0, "The dual clip, for negative advantages.")
    tau_pos: Positive = key(1.0, "`sapo`'s gate temperature for positive advantages.")
    tau_neg: Positive = key(1.05, "`sapo`'s gate temperature for negative advantages.")
    loss_agg_mode: Aggregation = key("token-mean", "How per-token losses become one number.")
    loss_scale_factor: Positive | None = key(
        None, "The divisor of `seq-mean-token-sum-norm`; null is `data.max_response_length`."
    )
    entropy_coeff: float = key(0.0, "The weight of the entropy bonus.")
    use_kl_loss: bool = key(False, "Add the KL from the reference to the loss.")
    kl_loss_coef: NonNegative = key(0.001, "The weight of the KL loss.")
    kl_loss_type: KlType = key("low_var_kl", "The KL estimator in the loss.")
    router_aux_loss_coef: NonNegative = key(0.0, "The weight of the loss that evens the load on a mixture's experts.")
    policy_loss: PolicyLossConfig = PolicyLossConfig()
    optim: OptimConfig = OptimConfig()
    fsdp_config: CompiledFsdpConfig = CompiledFsdpConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()


class LogProbConfig(Section):
    log_prob_micro_batch_size: int | None = key(None, GLOBAL_MICRO)
    log_prob_micro_batch_size_per_gpu: int | None = key(None, LOCAL_MICRO)
    log_prob_use_dynamic_bsz: bool = follows(f"{ACTOR}.use_dynamic_bsz", False, DYNAMIC)
    log_prob_max_token_len_per_gpu: Count = follows(f"{ACTOR}.ppo_max_token_len_per_gpu", 16384, BUDGET)


class RefModelConfig(Section):
    path: str | None = key(
        None, "The reference for KL terms, which needs the actor's tokenizer; null is the actor's model."
    )


class RefConfig(LogProbConfig):
    model: RefModelConfig = RefModelConfig()
    ulysses_sequence_parallel_size: Count = follows(f"{ACTOR}.ulysses_sequence_parallel_size", 1, ULYSSES)
    expert_parallel_size: Count = follows(f"{ACTOR}.expert_parallel_size", 1, EXPERTS + " It holds for teachers too.")
    use_torch_compile: bool | None = follows(f"{ACTOR}.use_torch_compile", None, COMPILE)
    fsdp_config: CompiledFsdpConfig = CompiledFsdpConfig()


class SamplingConfig(Section):
    n: Count = key(1, "Responses for each prompt.")
    do_sample: bool = key(True, "False decodes greedily.")
    temperature: NonNegative = key(1.0, "Divides the logits, in sampling and in every log-prob; 0 decodes greedily.")
    top_k: Annotated[int, Field(ge=-1)] = key(-1, "Sample among this many tokens; -1 or 0 is all.")
    top_p: Share = key(1.0, "Sample among the likeliest tokens that hold this much probability.")
    min_p: Fraction = key(0.0, "Sample among the tokens that have at least this share of the likeliest's probability.")

    @property
    def greedy(self) -> bool:
        return not self.do_sample or self.temperature == 0

    @property
    def truncates(self) -> bool:
        return not self.greedy and (self.top_k > 0 or self.top_p < 1 or self.min_p > 0)

    @property
    def log_prob_temperature(self) -> float:
        return 1.0 if self.greedy else self.temperature


class ValSamplingConfig(SamplingConfig):
    do_sample: bool = key(False, "False decodes greedily.")
    temperature: NonNegative = key(0.0, "Divides the logits; 0 decodes greedily.")


class EngineKwargsConfig(Section):
    vllm: dict[str, Any] = key({}, "Keyword arguments for `vllm.LLM`.")


class CheckpointEngineConfig(Section):
    update_weights_bucket_megabytes: Positive = key(
        2048, "`separate_async` sends the weights in pieces of this many MiB, and holds one on each side."
    )


class RolloutConfig(SamplingConfig, LogProbConfig):
    name: Literal["auto", "hf", "vllm"] = key("auto", "`auto` is `vllm` on CUDA where installed, else `hf`.")
    ignore_eos: bool = key(False, "Always generate `data.max_response_length` tokens.")
    stop: Annotated[list[Annotated[str, Field(min_length=1)]] | None, ONE_OR_MANY] = key(
        None, "Stop strings. A response or turn ends with the token that completes one, and keeps it."
    )
    max_kept_tokens: Natural = key(
        32,
        "With `top_k`, `top_p` or `min_p`, log-probs are normalised over the tokens that were kept. Without `top_k`, "
        "a place where more than this many were kept takes the whole vocabulary. 0 does so everywhere.",
    )
    max_num_seqs: Count = key(256, "The most responses that one engine decodes at once." + CHOSEN)
    max_num_batched_tokens: Count = key(8192, "The most prompt tokens in one forward pass.")
    max_draft_tokens: Natural = key(
        8, "`hf` without Triton: the most tokens that are guessed for a row, while few rows are left; 0 guesses none."
    )
    kv_cache_gb: Positive | None = key(
        None,
        "The KV cache of one engine, in GiB. Null is what `gpu_memory_utilization` leaves on CUDA; on CPU it is 4 for "
        "`hf` and 1 for vLLM.",
    )
    tensor_model_parallel_size: Count = key(1, "vLLM: ranks that share one engine.")
    gpu_memory_utilization: Share = key(0.5, "The engine's share of each GPU, for its weights and KV cache." + CHOSEN)
    standalone_gpu_memory_utilization: Share | None = key(
        None,
        "The engine's share of a GPU that only generates, in `separate_async`. Null is `gpu_memory_utilization` if "
        f"you set that, and otherwise {STANDALONE_SHARE}.",
    )
    max_model_len: Count | None = key(None, "vLLM: the context; null is prompt plus response.")
    enforce_eager: bool = key(False, "Generate with no CUDA graphs and no compiled layers.")
    enable_chunked_prefill: bool = key(True, "vLLM: split long prompts over forward passes.")
    enable_prefix_caching: bool = key(True, "vLLM: compute a group's prompt once.")
    free_cache_engine: bool = key(True, "Free the engine's weights and cache while training runs.")
    weight_sync_tolerance: Positive | None = key(
        None,
        "The largest mean gap between the rollout's and the trainer's log-probs at the start, as a share of their "
        "spread. Null is 0.1 in bf16; in fp32 it is 0.01 on CUDA and 0.001 on CPU.",
    )
    nnodes: Natural = key(
        0, "The rollout's own nodes in `separate_async`. They may be the trainer's, if they have room."
    )
    n_gpus_per_node: Natural | None = key(
        None, "Workers on each node of a separate rollout; null or 0 is as the trainer."
    )
    checkpoint_engine: CheckpointEngineConfig = CheckpointEngineConfig()
    engine_kwargs: EngineKwargsConfig = EngineKwargsConfig()
    multi_turn: MultiTurnConfig = MultiTurnConfig()
    val_kwargs: ValSamplingConfig = ValSamplingConfig()

    @property
    def kept_width(self) -> int:
        """How many of each place's likeliest tokens the rollout must report, or 0."""
        if not (self.truncates and self.max_kept_tokens):
            return 0
        return self.top_k if self.top_k > 0 else self.max_kept_tokens

    def standalone(self) -> "RolloutConfig":
        """The settings of an engine that has its device to itself."""
        share = self.standalone_gpu_memory_utilization or self.gpu_memory_utilization
        return self.model_copy(update={"free_cache_engine": False, "gpu_memory_utilization": share})


class ActorRolloutRefConfig(Section):
    model: ModelConfig = ModelConfig()
    actor: ActorConfig = ActorConfig()
    ref: RefConfig = RefConfig()
    rollout: RolloutConfig = RolloutConfig()

    @property
    def own_reference(self) -> ModelConfig | None:
        """As in verl, it shares the actor's `override_config`."""
        path = self.ref.model.path
        if path is None or path == self.model.path:
            return None
        return ModelConfig(path=path, **self.model.model_dump(include={"trust_remote_code", "override_config"}))

    @property
    def reference_is_the_actor(self) -> bool:
        """Under LoRA, the actor with its adapter off."""
        return self.model.uses_lora and not self.own_reference


class CriticModelConfig(PretrainedConfig):
    path: str = follows("actor_rollout_ref.model.path", DEFAULT_MODEL, "The model under the value head.")
    trust_remote_code: bool = follows(
        "actor_rollout_ref.model.trust_remote_code", False, "Allow the model's own code to run."
    )
    enable_gradient_checkpointing: bool = key(True, RECOMPUTE)


class CriticConfig(Section):
    ppo_mini_batch_size: Count = follows(f"{ACTOR}.ppo_mini_batch_size", 256, "Prompts in one optimizer update.")
    ppo_micro_batch_size: int | None = key(None, GLOBAL_MICRO)
    ppo_micro_batch_size_per_gpu: int | None = key(None, LOCAL_MICRO)
    forward_micro_batch_size: int | None = key(None, f"{GLOBAL_MICRO} {FOR_VALUES}")
    forward_micro_batch_size_per_gpu: int | None = key(None, f"{LOCAL_MICRO} {FOR_VALUES}")
    use_dynamic_bsz: bool = follows(f"{ACTOR}.use_dynamic_bsz", False, DYNAMIC)
    ppo_max_token_len_per_gpu: Count = key(32768, BUDGET + CHOSEN)
    forward_max_token_len_per_gpu: Count = follows(
        "critic.ppo_max_token_len_per_gpu", 32768, "The token budget of the pass that computes values."
    )
    ulysses_sequence_parallel_size: Count = key(1, ULYSSES)
    expert_parallel_size: Count = key(1, EXPERTS + CHOSEN)
    use_torch_compile: bool | None = follows(f"{ACTOR}.use_torch_compile", None, COMPILE)
    ppo_epochs: Count = follows(f"{ACTOR}.ppo_epochs", 1, "Passes over each step's responses.")
    shuffle: bool = follows(f"{ACTOR}.shuffle", False, "Draw new mini-batches for each pass.")
    cliprange_value: NonNegative = key(0.5, "How far a value may move from its old one.")
    loss_agg_mode: Aggregation = follows(f"{ACTOR}.loss_agg_mode", "token-mean", "How per-token losses are averaged.")
    model: CriticModelConfig = CriticModelConfig()
    optim: CriticOptimConfig = CriticOptimConfig()
    fsdp: CompiledFsdpConfig = CompiledFsdpConfig()
