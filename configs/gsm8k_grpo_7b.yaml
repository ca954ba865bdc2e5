# GRPO with a KL loss on eight 80 GB GPUs.
defaults: [gsm8k, _self_]
actor_rollout_ref:
  model: {path: Qwen/Qwen2.5-7B-Instruct}
  actor: {use_kl_loss: true}
  ref:
    fsdp_config: {param_offload: true}
  rollout: {name: vllm, n: 8, tensor_model_parallel_size: 2, gpu_memory_utilization: 0.6}
algorithm:
  adv_estimator: grpo
trainer:
  experiment_name: grpo_7b
  n_gpus_per_node: 8
