"""Every key of verl 0.1 to 0.9.1 that the schema lacks, and what becomes of it. docs/from-verl.md is made from this.

An entry covers the key and everything under it; the longest match wins. `{a,b}` expands as in a shell.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from verl_lite.config.multi_turn import MULTI_TURN
from verl_lite.config.off_policy import CORRECTION, MODE
from verl_lite.config.plan import REF, REWARD_MODEL, ROLLOUT
from verl_lite.config.reward_model import JudgeRolloutConfig
from verl_lite.config.roles import ACTOR, PolicyLossConfig
from verl_lite.config.schema import Config

MODEL = "actor_rollout_ref.model"
SEPARATE = "trainer.v1.separate_async"
ROLES = f"{{{ACTOR},{REF},critic,{REWARD_MODEL}}}"
MODELS = f"{{{MODEL},critic.model,{REWARD_MODEL}}}"
FSDP = f"{{{ACTOR}.fsdp_config,{REF}.fsdp_config,critic.fsdp,{REWARD_MODEL}.fsdp}}"
TRAINED = f"{{{ACTOR},critic}}"
COVARIANCE_KEYS = ("loss_mode", "clip_cov_ratio", "clip_cov_lb", "clip_cov_ub", "kl_cov_ratio", "ppo_kl_coef")

# Applied again until no entry matches, so an old section's keys need no entries of their own.
RENAMED = {
    f"{ACTOR}.grad_clip": f"{ACTOR}.optim.clip_grad",
    f"{ACTOR}.optim.warmup_style": f"{ACTOR}.optim.lr_scheduler_type",
    f"{ACTOR}.checkpoint.contents": f"{ACTOR}.checkpoint.save_contents",
    f"{ACTOR}.policy_loss.tau_pos": f"{ACTOR}.tau_pos",
    f"{ACTOR}.policy_loss.tau_neg": f"{ACTOR}.tau_neg",
    f"{ACTOR}.fsdp_config.ulysses_sequence_parallel_size": f"{ACTOR}.ulysses_sequence_parallel_size",
    f"{REF}.fsdp_config.ulysses_sequence_parallel_size": f"{REF}.ulysses_sequence_parallel_size",
    **{
        f"{role}.megatron.expert_model_parallel_size": f"{role}.expert_parallel_size"
        for role in (ACTOR, REF, "critic", REWARD_MODEL)
    },
    f"{ACTOR}.megatron.router_replay": f"{ACTOR}.router_replay",
    f"{ROLLOUT}.n_val": f"{ROLLOUT}.val_kwargs.n",  # These two come from forks of verl.
    f"{ROLLOUT}.val_temperature": f"{ROLLOUT}.val_kwargs.temperature",
    f"{ROLLOUT}.prompt_length": "data.max_prompt_length",
    f"{ROLLOUT}.response_length": "data.max_response_length",
    f"{{{ROLLOUT},data}}.trust_remote_code": f"{MODEL}.trust_remote_code",
    f"{ROLES}.rollout_n": f"{ROLLOUT}.n",
    f"{{{TRAINED}.data_loader_seed,{FSDP}.seed,{ROLLOUT}.seed}}": "trainer.seed",
    f"{MULTI_TURN}.max_turns": f"{MULTI_TURN}.max_assistant_turns",
    **{f"{ACTOR}.{name}": f"{ACTOR}.policy_loss.{name}" for name in COVARIANCE_KEYS},
    "distillation.teacher_model": "distillation.teacher_models.teacher_model",
    "distillation.teacher_model.enable_resource_pool": "distillation.enable_resource_pool",
    "distillation.teacher_model.n_gpus_per_node": "distillation.n_gpus_per_node",
    "distillation.teacher_model.nnodes": "distillation.nnodes",
    "trainer.profile_steps": "global_profiler.steps",
    "critic.grad_clip": "critic.optim.clip_grad",
    "critic.optim.warmup_style": "critic.optim.lr_scheduler_type",
    "critic.model.fsdp_config": "critic.fsdp",
    "critic.fsdp.ulysses_sequence_parallel_size": "critic.ulysses_sequence_parallel_size",
    "rollout.nnodes": f"{ROLLOUT}.nnodes",
    "rollout.n_gpus_per_node": f"{ROLLOUT}.n_gpus_per_node",
    "custom_reward_function": "reward.custom_reward_function",
    "ray_init.runtime_env.env_vars": "ray_kwargs.ray_init.runtime_env.env_vars",
    "reward_manager": "reward.reward_manager",
    "{reward_model.,}sandbox_fusion": "reward.sandbox_fusion",
    "reward_model": REWARD_MODEL,
    "reward_model.model": REWARD_MODEL,
    "reward_model.model.path": f"{REWARD_MODEL}.model_path",
    "reward_model.model.fsdp_config": f"{REWARD_MODEL}.fsdp",
    "reward_model.num_workers": "reward.num_workers",
    "reward_model.reward_manager": "reward.reward_manager.name",
    "reward_model.reward_kwargs": "reward.reward_kwargs",
    "reward_model.overlong_buffer": "reward.reward_kwargs.overlong_buffer_cfg",
    "algorithm.rollout_is_threshold": "algorithm.rollout_correction.rollout_is_threshold",
    "trainer.val_generations_to_log_to_wandb": "trainer.log_val_generations",
}

RENAMED_VALUES: dict[str, dict[Any, Any]] = {
    "trainer.logger": {"tracking": "wandb"},
    f"{ACTOR}.router_replay.mode": {None: "disabled", False: "disabled"},
    "data.image_key": {None: "images", False: "images"},
    f"{ACTOR}.freeze_vision_tower": {None: False},
    **{f"{role}.fsdp_config.offload_policy": {None: False} for role in (ACTOR, REF)},
    "critic.fsdp.offload_policy": {None: False},
    **{
        f"{REWARD_MODEL}.rollout.{name}": dict.fromkeys((None, 0), getattr(JudgeRolloutConfig(), name))
        for name in ("prompt_length", "response_length")
    },
    "trainer.resume_from_path": {False: None},
    **{f"{ACTOR}.policy_loss.{name}": {None: getattr(PolicyLossConfig(), name)} for name in COVARIANCE_KEYS[1:]},
    f"{MULTI_TURN}.format": {"qwen3_xml": "qwen3_coder", "llama3": "llama3_json", "auto": None},
}

UNSUPPORTED_VALUES = {
    f"{ROLLOUT}.name": {"sglang": "SGLang", "sglang_async": "SGLang", "trtllm": "TensorRT-LLM"},
    f"{ACTOR}.router_replay.mode": {"R2": "Replaying the trainer's own routing"},
    "trainer.device": {"npu": "Training on Ascend NPUs"},
    "reward.reward_manager.name": {"remote": "Remote scoring", "rate_limited": "Rate-limited scoring"},
}

# Why they have no effect -> the keys.
NO_EFFECT = {
    "sequences are always packed, prompts shared, ranks balanced and logits chunked": f"""
        {{{MODELS},{ACTOR}}}.{{use_remove_padding,use_fused_kernels}} {ACTOR}.use_prefix_grouper trainer.balance_batch
        {MODELS}.{{use_liger,fused_kernel_options,tiled_mlp}} {MODELS}.override_config.attn_implementation
        {{{ROLES},{FSDP}}}.{{entropy_from_logits_with_chunking,entropy_from_logits_chunk_size,entropy_checkpointing}}
        {{{ROLES},{FSDP}}}.{{pad_to_length,pad_to_length_bucket}}""",
    "FSDP2 is set up one way; to save memory use param_offload, optimizer_offload or offload_policy": f"""
        {FSDP}.{{grad_offload,wrap_policy,forward_prefetch,forward_only,use_orig_params,turbo_config}}
        {FSDP}.use_no_sync_for_gradient_accumulation {MODELS}.{{enable_activation_offload,use_shm}}""",
    "trained weights and gradients are always kept in fp32, and trainer.precision sets the compute type": f"""
        {FSDP}.{{model_dtype,mixed_precision.reduce_dtype,mixed_precision.buffer_dtype}} {MODEL}.torch_dtype""",
    "the rollout runs inside the workers, and gets whole weights with LoRA merged, over NCCL or gloo": f"""
        {ROLLOUT}.{{mode,load_format,layered_summon,multi_stage_wake_up,checkpoint_engine,skip_tokenizer_init}}
        {ROLLOUT}.{{update_weights_bucket_megabytes,cudagraph_capture_sizes,scheduling_policy,agent.num_workers}}
        {ROLLOUT}.{{ray_actor_max_concurrency,external_kv_cache_invalidation}}
        {ROLLOUT}.{{calculate_log_probs,micro_batch_size}}
        {ROLLOUT}.engine_kwargs.{{swap_space,vllm.swap_space,vllm.disable_mm_preprocessor_cache}}
        {MODEL}.lora.{{merge,resync_base}}""",
    "the reward model runs on the training devices, with its own tokenizer, and a judge on the built-in engine": f"""
        {REWARD_MODEL}.{{rollout,enable_resource_pool,n_gpus_per_node,nnodes,input_tokenizer,use_reward_loop}}
        {REWARD_MODEL}.{{use_torch_compile,fsdp.use_torch_compile}}
        {REWARD_MODEL}.{{launch_reward_fn_async,ulysses_sequence_parallel_size,param_offload,fsdp.min_num_params}}""",
    "prompts are read once, up front, and validation is batched by the rollout": """
        data.{val_batch_size,validation_shuffle,dataloader_num_workers,filter_overlong_prompts_workers,use_shm}
        data.{return_raw_chat,return_raw_input_ids,return_full_prompt,cache_dir}
        algorithm.filter_groups.max_inflight_gen_batches""",
    "one checkpoint folder holds actor and critic, and trainer.max_actor_ckpt_to_keep prunes it": f"""
        critic.checkpoint.{{contents,save_contents}} {TRAINED}.checkpoint.{{async_save,strict}}
        trainer.{{max_critic_ckpt_to_keep,remove_previous_ckpt_in_save,del_local_ckpt_after_load,esi_redundant_time}}""",
    "teachers run on the training devices, under the reference's keys for sharding and micro-batches": """
        distillation.{nnodes,n_gpus_per_node,distillation_loss.use_chunked_topk,distillation_loss.chunked_topk_chunk_size}
        distillation.teacher_models.NAME.{inference,num_replicas,_target_}""",
    "global_profiler.steps writes a torch trace on every rank; verl's other profilers and metrics are absent": f"""
        {{{ROLES},{ROLLOUT},actor_rollout_ref}}.profiler global_profiler
        trainer.{{profile_continuous_steps,npu_profile,controller_nsight_options,worker_nsight_options}}
        {ROLLOUT}.{{trace,prometheus,disable_log_stats,moe_load_balance_metrics_interval}}
        {ACTOR}.{{calculate_entropy,calculate_sum_pi_squared}} reward.reward_kwargs.overlong_buffer_cfg.log""",
    "Ray, timeouts (see watchdog.*) and verl's internals are managed here": f"""
        {{ray_kwargs.,}}ray_init.{{num_cpus,timeline_json_file,include_dashboard,runtime_env.py_executable}}
        ray_kwargs.timeline_json_file transfer_queue hydra
        {{actor_rollout_ref,critic}}.nccl_timeout {TRAINED}.optim.total_training_steps
        trainer.{{ray_wait_register_center_timeout,use_legacy_worker_impl,use_v1}}""",
    "they are none of the keys of asynchronous training that docs/async.md lists": "trainer.v1",
    "sampled tokens are never tokenized again, and tools run in verl_lite's own loop": f"""
        {MULTI_TURN}.{{use_inference_chat_template,tokenization_sanity_check_mode,num_repeat_rollouts}}
        {MULTI_TURN}.{{completion_callback,enable_tokenization_sanity_check}}""",
    "the model's own processor prepares any number of pictures, on the workers": f"""
        data.{{image_patch_size,return_multi_modal_inputs}} {ROLLOUT}.limit_images""",
    "the actor's router_replay.mode alone decides, and routes are never written to a file": f"""
        {{{REF},critic,{REWARD_MODEL}}}.router_replay {ACTOR}.router_replay.{{record_file,replay_file}}
        {ROLLOUT}.enable_rollout_routing_replay""",
    "they tune a feature that is off": f"""
        {ROLLOUT}.{{disaggregation,skip_dump_dir,engine_kwargs.sglang,engine_kwargs.trtllm,mtp}}
        {{{ACTOR},{ACTOR}.policy_loss}}.dro_beta
        {MODELS}.{{mtp,lora}} critic.model.{{lora_alpha,target_modules,exclude_modules}}
        algorithm.pf_ppo skip distillation.{{enable_resource_pool,distillation_loss.global_batch_info}}
        reward.{{sandbox_fusion,reward_manager.module.name}} {REWARD_MODEL}.reward_loop_class_name""",
}


@dataclass(frozen=True)
class Unsupported:
    """Keys that are refused unless their value is null or one of `harmless`, which starts with verl's default."""

    feature: str
    keys: str
    harmless: tuple[Any, ...] = ()
    harmless_if: Callable[[Any, Config], bool] | None = None
    advice: str = ""
    # A copy of verl's config file lists the key at its default, but an override shows that the feature is wanted.
    harmless_only_in_files: bool = False


OFF = (False,)
UNSUPPORTED = (
    Unsupported("Megatron or another engine than FSDP", f"{{{ROLES},{FSDP}}}.strategy", ("fsdp", "fsdp2")),
    Unsupported(
        "Megatron or another engine than FSDP",
        f"{ROLES}.{{megatron,veomni,torchtitan,mindspeed,load_weight}} model_engine",
        ("dp",),
    ),
    Unsupported(
        "Megatron's LoRA",
        f"{MODELS}.lora.{{rank,adapter_path}}",
        (0,),
        advice=f"Use {MODEL}.lora_rank or lora_adapter_path.",
    ),
    Unsupported("LoRA on the critic", "critic.model.{lora_rank,lora_adapter_path}", (0,)),
    Unsupported(
        "Training on video or audio",
        "data.{video_key,audio_key}",
        ("videos", "audios", False),
        harmless_only_in_files=True,
    ),
    Unsupported(
        "A custom agent loop or interaction",
        f"{MULTI_TURN}.interaction_config_path {ROLLOUT}.{{agent,chat_scheduler}}",
        ("single_turn_agent", "tool_agent", False),
        advice=f"Write it as a loop around an OpenAI client and set {MULTI_TURN}.agent.path (see docs/own-agents.md), "
        "or as an environment (see docs/agents.md).",
    ),
    Unsupported("A router of requests", f"{ROLLOUT}.router_config_path", OFF),
    Unsupported(
        "Measuring prompts with other tools than the rollout's",
        "data.{tool_config_path,function_tool_path}",
        OFF,
        lambda value, config: value in config.actor_rollout_ref.rollout.multi_turn.model_dump().values(),
        advice=f"Set the key under {MULTI_TURN}.",
    ),
    Unsupported("Prefill and decoding on separate GPUs", f"{ROLLOUT}.disaggregation.enabled", OFF),
    Unsupported(
        "Switching the hybrid engine apart from the mode",
        "actor_rollout_ref.hybrid_engine",
        (True,),
        lambda _, config: config.trainer.v1.is_separate,
        advice=f"For verl's one-step-off policy, add {MODE}=separate_async.",
    ),
    Unsupported(
        "verl's older fully asynchronous trainer",
        "async_training",
        OFF,
        advice=f"Use {MODE}=separate_async, which always resumes partial responses, and remove this key.",
    ),
    Unsupported(
        "A share of stale samples",
        "async_training.staleness_threshold",
        (0,),
        advice=f"Give that value to {SEPARATE}.num_warmup_batches, with {MODE}=separate_async.",
    ),
    Unsupported(
        "This older form of the sync interval",
        "async_training.{trigger_parameter_sync_step,require_batches}",
        (0,),
        advice=f"Set {SEPARATE}.parameter_sync_step to trigger_parameter_sync_step x require_batches, and "
        "data.train_batch_size to that many mini-batches.",
    ),
    Unsupported(
        "A run's length in prompts",
        "rollout.total_rollout_steps",
        advice="Set trainer.total_training_steps to that number over data.train_batch_size.",
    ),
    Unsupported(
        "Generating on idle trainer GPUs",
        f"{SEPARATE}.hybrid_rollout.enable_switch",
        OFF,
        lambda _, config: not config.trainer.v1.is_separate,
        advice=f"{MODE}=colocate_async generates on all of them.",
    ),
    Unsupported("A custom sampler of groups", "trainer.v1.sampler.custom_sampler"),
    Unsupported("Refilling failed groups", "trainer.v1.sampler.sync_refill_failed_groups", OFF),
    Unsupported(
        "Data, expert or pipeline parallelism inside a rollout engine",
        f"{ROLLOUT}.{{data_parallel_size,expert_parallel_size,pipeline_model_parallel_size}}",
        (1,),
    ),
    Unsupported("Dropping slow responses", f"{ROLLOUT}.over_sample_rate", (0,)),
    Unsupported("Replaying saved rollouts", f"{ROLLOUT}.skip_rollout skip.{{rollout,rollout_tq}}.enable", OFF),
    Unsupported("FIRE sampling", f"{ROLLOUT}.use_fire_sampling", OFF),
    Unsupported("A repetition penalty", f"{ROLLOUT}.repetition_penalty", (1,)),
    Unsupported(
        "Another kind of rollout log-prob", f"{ROLLOUT}.{{logprobs_mode,topk_log_probs}}", ("processed_logprobs", 0)
    ),
    Unsupported("Quantization", f"{ROLLOUT}.{{quantization,quantization_config_file}} {FSDP}.qat.enable", (False, [])),
    Unsupported("Multi-token prediction", f"{{{MODELS},{ROLLOUT}}}.mtp.enable", OFF),
    Unsupported("Bitwise determinism on GPUs", f"{{{FSDP},{ROLLOUT}}}.{{full_determinism,batch_invariant}}", OFF),
    Unsupported(
        "A compute type for one role",
        f"{FSDP}.{{dtype,mixed_precision.param_dtype}} {ROLLOUT}.dtype",
        ("bfloat16", "bf16"),
        lambda value, config: value in ("float32", "fp32") and config.trainer.precision == "fp32",
        advice="trainer.precision sets bf16 or fp32 for all of them.",
    ),
    Unsupported(
        "An optimizer other than plain AdamW",
        f"{TRAINED}.optim.{{optimizer,optimizer_impl,override_optimizer_config}}",
        ("AdamW", "torch.optim"),
    ),
    Unsupported("Counting warm-up steps from 1", f"{TRAINED}.optim.zero_indexed_step", (True,)),
    Unsupported("PF-PPO", "algorithm.use_pf_ppo", OFF),
    Unsupported("Score centering", f"{CORRECTION}.score_centering", OFF),
    Unsupported(
        "This older form of rejection",
        f"{CORRECTION}.rollout_token_veto_threshold",
        OFF,
        advice="Use rollout_rs=seq_max_k2, whose threshold is half the squared log of the ratio.",
    ),
    Unsupported(
        "A separate lower bound for rejection",
        f"{CORRECTION}.rollout_rs_threshold_lower",
        harmless_if=lambda _, config: config.algorithm.rollout_correction.rollout_rs is None,
        advice="Write rollout_rs_threshold=lower_upper.",
    ),
    Unsupported(
        "This older form of importance sampling",
        f"{ACTOR}.tis_imp_ratio_cap algorithm.rollout_is",
        (-1, False),
        advice="Use algorithm.rollout_correction.rollout_is=token and its rollout_is_threshold.",
    ),
    Unsupported(
        "A custom data loader or generator",
        "data.{custom_dataloader,datagen}",
        advice="Use data.map_function or data.sampler (see docs/data.md).",
    ),
    Unsupported("Sandbox Fusion", "reward.sandbox_fusion.url", advice="Call it from a custom_reward_function."),
    Unsupported(
        "A custom reward manager",
        f"""reward.{{preset,reward_manager.source,reward_manager.module.path}}
        {REWARD_MODEL}.reward_loop_{{source,module_path}}""",
        ("register",),
        advice="Use a custom_reward_function.",
    ),
    Unsupported("Changing the reward model's config", f"{REWARD_MODEL}.override_config"),
    Unsupported(
        "A tokenizer or model config apart from the actor's",
        f"data.tokenizer critic.model.tokenizer_path {MODELS}.hf_config_path",
        harmless_if=lambda value, config: value == config.actor_rollout_ref.model.path,
    ),
    Unsupported(
        "A library or chat template for one role",
        f"{{critic.model,{REWARD_MODEL}}}.external_lib critic.model.custom_chat_template",
        harmless_if=lambda value, config: value == config.actor_rollout_ref.model.external_lib,
        advice=f"{MODEL}.external_lib serves all roles.",
    ),
    Unsupported(
        "A loss scale for the critic alone",
        "critic.loss_scale_factor",
        harmless_if=lambda value, config: value == config.actor_rollout_ref.actor.loss_scale_factor,
    ),
    Unsupported(
        "Switching the critic apart from the estimator",
        "critic.enable",
        harmless_if=lambda value, config: value == config.uses_critic,
        advice="There is a critic exactly when algorithm.adv_estimator=gae.",
    ),
    Unsupported(
        "Resuming a part of a checkpoint",
        f"{TRAINED}.checkpoint.load_contents",
        harmless_if=lambda value, _: all(part in str(value) for part in ("model", "optimizer", "extra")),
        advice="Export the checkpoint and train from the export.",
    ),
    Unsupported("HDFS or a checkpoint callback", "trainer.{default_hdfs_dir,checkpoint_callback_class}"),
    Unsupported(
        "Setting up Ray from the config",
        "{ray_kwargs.,}ray_init",
        advice="To join a cluster, export RAY_ADDRESS. Only runtime_env.env_vars is honoured.",
    ),
)
