"""Estimates the bytes that one device needs in each phase of a step, and what offload needs of the host."""

from dataclasses import dataclass, replace
from functools import cached_property

from verl_lite.config.keys import value_of
from verl_lite.config.plan import REF, REWARD_MODEL, make_plan
from verl_lite.config.roles import ACTOR, FsdpConfig, RolloutConfig
from verl_lite.config.schema import Config
from verl_lite.engine.heads import LOGITS_IN_A_CHUNK, PADDED_COST
from verl_lite.models.facts import ModelFacts
from verl_lite.models.sizes import Unit
from verl_lite.preflight.memory.passes import FP32, Pass
from verl_lite.rollout.hf import memory as rollout_memory
from verl_lite.run.context import Inputs

# It covers what the sums leave out: a micro-batch's columns, small buffers and the allocator's rounding.
MARGIN = 1.02
# With room for fewer sequences than this, a rollout would decode one response at a time.
FEWEST_SEQUENCES = 2
GENERATION = "generation"
SYNC = "the weight sync"


@dataclass(frozen=True)
class Role:
    """`passes` are named as in the batch plan, and a trained role's update is the first. The last two are keys."""

    name: str
    model: ModelFacts
    passes: tuple[str, ...]
    fsdp: str
    recompute: str | None = None

    @property
    def is_trained(self) -> bool:
        return self.recompute is not None

    @property
    def expert_parallel(self) -> str:
        return f"{self.fsdp.rpartition('.')[0]}.expert_parallel_size"


def roles_of(config: Config, inputs: Inputs) -> list[Role]:
    shares_the_actor = config.uses_reference and config.actor_rollout_ref.reference_is_the_actor
    passes = ("actor", "log_prob", "ref") if shares_the_actor else ("actor", "log_prob")
    recompute = "actor_rollout_ref.model.enable_gradient_checkpointing"
    roles = [Role("actor", inputs.actor, passes, f"{ACTOR}.fsdp_config", recompute)]
    if config.uses_reference and not shares_the_actor:
        roles.append(Role("ref", inputs.reference or inputs.actor, ("ref",), f"{REF}.fsdp_config"))
    for teacher in inputs.teachers.values():
        roles.append(Role("teacher", teacher, ("teacher",), f"{REF}.fsdp_config"))
    if inputs.critic:
        recompute = "critic.model.enable_gradient_checkpointing"
        roles.append(Role("critic", inputs.critic, ("critic", "values"), "critic.fsdp", recompute))
    rewarding = inputs.reward_model or inputs.judge
    if rewarding:
        roles.append(Role("reward_model", rewarding.model, ("reward_model",), f"{REWARD_MODEL}.fsdp"))
    ranks = config.trainer.world_size
    return [replace(role, model=_padded(role.model, value_of(config, role.fsdp).shards(ranks))) for role in roles]


def _padded(model: ModelFacts, shards: int) -> ModelFacts:
    """FSDP cuts a stack between its experts, and pads it until each shard has as many: 8 experts on 32 ranks are 32."""
    experts = model.sizes.experts
    if not experts or experts.count % shards == 0:
        return model
    missing = shards - experts.count % shards
    parameters = experts.weights.parameters // experts.count * missing
    trained = experts.weights.trained // experts.count * missing

    def grown(unit: Unit) -> Unit:
        return Unit(unit.parameters + parameters, unit.trained + trained)

    padded_experts = replace(experts, weights=grown(experts.weights))
    return replace(
        model,
        parameters=model.parameters + experts.layers * parameters,
        trained_shapes=model.trained_shapes | {"padding": (experts.layers, trained)},
        sizes=replace(model.sizes, layer=grown(model.sizes.layer), experts=padded_experts),
    )


class Estimate:
    """`present` is the size of a device in bytes."""

    def __init__(self, config: Config, inputs: Inputs, present: int) -> None:
        self.config = config
        self.present = present
        self.roles = roles_of(config, inputs)
        self._actor = inputs.actor
        self._plan = make_plan(config)
        self._on_cuda = config.trainer.device == "cuda"
        self._uses_triton = self._on_cuda and config.trainer.use_triton is not False
        self._is_separate = config.trainer.v1.is_separate
        self._width = 2 if config.trainer.precision == "bf16" else FP32

    @cached_property
    def phases(self) -> dict[str, float]:
        """By the name of a pass, `GENERATION` or `SYNC`."""
        needs = {} if self.config.sft.enable else {SYNC: self._sync(), GENERATION: self._generation()}
        for role in self.roles:
            for name, needed in self.passes_of(role).items():
                needs[name] = max(needed, needs.get(name, 0))
        return needs

    @property
    def peak(self) -> float:
        return max(self.phases.values())

    def passes_of(self, role: Role) -> dict[str, float]:
        beside = self.training_state(running=role) + self._kept_by_the_rollout()
        needs = {}
        for name in role.passes:
            work = self._pass(role, name)
            if self.config.trainer.val_only and role.name != "reward_model":  # Validation only generates and scores.
                needs[name] = beside
            elif role.name == "reward_model" and self.config.reward.reward_model.judges:
                needs[name] = beside + self.judge_engine(role.model) - self._shared_with_the_engine(role)
            elif role.recompute and name == role.passes[0]:
                needs[name] = beside + work.update_bytes(value_of(self.config, role.recompute))
            else:
                needs[name] = beside + work.forward_bytes()
        return {name: MARGIN * needed for name, needed in needs.items()}

    def sent_bytes(self, role: Role) -> float:
        recomputes = bool(role.recompute and value_of(self.config, role.recompute))
        return self._pass(role, role.passes[0]).sent_bytes(recomputes)

    def training_state(self, running: Role | None = None) -> float:
        """The weights and moments that are on the device while that role runs, or while none does."""
        total = 0.0
        for role in self.roles:
            fsdp = self._fsdp(role)
            if not fsdp.offload_policy and (role == running or not fsdp.param_offload):
                total += self._weights(role)
            if not (fsdp.offload_policy or fsdp.optimizer_offload):
                total += self._moments(role)
        return total

    def offloaded(self) -> float:
        """The host memory that one rank's offload takes."""
        total = 0.0
        for role in self.roles:
            fsdp = self._fsdp(role)
            if fsdp.offload_policy:
                total += self._pinned_by_fsdp(role) + self._moments(role)
            else:
                total += fsdp.param_offload * self._weights(role) + fsdp.optimizer_offload * self._moments(role)
        return total

    @cached_property
    def rollout(self) -> RolloutConfig:
        settings = self.config.actor_rollout_ref.rollout
        return settings.standalone() if self._is_separate else settings

    @property
    def rollout_weights(self) -> float:
        return self._actor.parameters * self._width / self.rollout.tensor_model_parallel_size

    @property
    def sequence_bytes(self) -> int:
        """The keys and values of the longest sequence."""
        token = rollout_memory.token_bytes(self.rollout, self._actor.config, self._width)
        vllms_context = self.rollout.max_model_len if self.rollout.name == "vllm" else None
        return token * (vllms_context or self.config.max_sequence_length)

    @property
    def engine_without_cache(self) -> float:
        if not self._on_cuda:
            return self.rollout_weights
        return self.rollout_weights + rollout_memory.working_bytes(self.rollout, self._actor.config)

    @property
    def smallest_engine(self) -> float:
        """The engine's weights, a step's own needs, and the smallest KV cache that is of use."""
        given = self.rollout.kv_cache_gb
        return self.engine_without_cache + (given * 2**30 if given else FEWEST_SEQUENCES * self.sequence_bytes)

    @property
    def share(self) -> float:
        return self.rollout.gpu_memory_utilization * self.present

    def _engine(self) -> float:
        """vLLM takes its whole share. The built-in engine takes less where less is free."""
        if self._on_cuda and self.rollout.name == "vllm":
            return max(self.share, self.smallest_engine)
        return self.smallest_engine

    def judge_engine(self, model: ModelFacts) -> float:
        settings = self.config.reward.reward_model.rollout
        cache = (
            FEWEST_SEQUENCES * settings.context * rollout_memory.token_bytes(settings.engine, model.config, self._width)
        )
        working = rollout_memory.working_bytes(settings.engine, model.config) if self._on_cuda else 0
        return model.parameters * self._width + cache + working

    def _shared_with_the_engine(self, judge: Role) -> float:
        """Weights that are neither sharded nor offloaded are the engine's own."""
        fsdp = self._fsdp(judge)
        is_copied = fsdp.shards(self._plan.world_size) > 1 or fsdp.param_offload or fsdp.offload_policy
        return 0 if is_copied else self._weights(judge)

    def _generation(self) -> float:
        return self._engine() + (self._bucket() if self._is_separate else self.training_state())

    def _sync(self) -> float:
        """A tensor is gathered while the one before it is still held. LoRA is merged in fp32."""
        width = FP32 if self.config.actor_rollout_ref.model.uses_lora else self._width
        gathered = 3 * self._actor.sizes.largest_tensor
        if experts := self.roles[0].model.sizes.experts:  # With their padding.
            gathered = max(gathered, experts.weights.parameters)
        needed = self.training_state(running=self.roles[0]) + gathered * width
        if self._is_separate:
            return MARGIN * (needed + self._bucket())
        return MARGIN * (needed + max(self.rollout_weights, self._kept_by_the_rollout()))

    def _kept_by_the_rollout(self) -> float:
        """While training runs on the same device."""
        if self._is_separate or self.config.sft.enable:
            return 0
        if not self.rollout.free_cache_engine:
            if not self._on_cuda:
                return self.rollout_weights
            return self.smallest_engine if self.rollout.kv_cache_gb else max(self.share, self.smallest_engine)
        may_capture = self._uses_triton and not self.rollout.enforce_eager
        if (
            self.rollout.name == "hf"
            and may_capture
            and not (self._actor.why_not_packed or self._actor.sizes.recurrent)
        ):
            # The built-in engine's CUDA graphs hold the addresses of these.
            return self.rollout_weights + rollout_memory.decode_bytes(self.rollout, self._actor.config)
        return 0

    def _bucket(self) -> float:
        megabytes = self.rollout.checkpoint_engine.update_weights_bucket_megabytes
        return min(megabytes * 2**20, self._actor.parameters * self._width)

    def _pass(self, role: Role, name: str) -> Pass:
        plan = self._plan.passes[name]
        rows = min(plan.rows_per_rank, plan.max_rows or plan.rows_per_rank)
        tokens = rows * self.config.max_sequence_length
        budget = plan.max_tokens or tokens
        if plan.max_tokens and role.model.sizes.recurrent:
            budget = max(budget // PADDED_COST, self.config.max_sequence_length)
        tokens = min(tokens, budget) // plan.sequence_parallel
        return Pass(
            model=role.model,
            is_trained=role.is_trained,
            fsdp=self._fsdp(role),
            world_size=self._plan.world_size,
            width=self._width,
            tokens=tokens,
            logits_in_a_chunk=LOGITS_IN_A_CHUNK[self.config.trainer.device],
            uses_triton=self._uses_triton,
            expert_parallel=value_of(self.config, role.expert_parallel),
        )

    def _fsdp(self, role: Role) -> FsdpConfig:
        fsdp = value_of(self.config, role.fsdp)
        if self._on_cuda:
            return fsdp
        return fsdp.model_copy(update={"param_offload": False, "optimizer_offload": False, "offload_policy": False})

    def _weights(self, role: Role) -> float:
        width = FP32 if role.is_trained else self._width
        return role.model.parameters * width / self._fsdp(role).shards(self._plan.world_size)

    def _moments(self, role: Role) -> float:
        if not role.is_trained or self.config.trainer.val_only:
            return 0
        return role.model.trained_parameters * 2 * FP32 / self._fsdp(role).shards(self._plan.world_size)

    def _pinned_by_fsdp(self, role: Role) -> float:
        """Weights and gradients. torch rounds each pinned tensor up to a power of two."""
        shards = self._fsdp(role).shards(self._plan.world_size)
        total = 0
        for tensor in role.model.sizes.tensors:
            nbytes = tensor.parameters * (FP32 if role.is_trained else self._width) // shards
            copies = 2 if role.is_trained and tensor.trained else 1
            total += copies << max(0, nbytes - 1).bit_length()
        return total
