# GRPO on two nodes of eight 80 GB GPUs: one trains while the other generates, up to two steps ahead.
defaults: [gsm8k, _self_]
actor_rollout_ref:
  model: {path: Qwen/Qwen2.5-7B-Instruct}
  rollout: {name: vllm, n: 8, nnodes: 1, gpu_memory_utilization: 0.85}
algorithm:
  adv_estimator: grpo
trainer:
  experiment_name: separate_async
  nnodes: 1
  n_gpus_per_node: 8
  v1:
    trainer_mode: separate_async
    separate_async: {num_warmup_batches: 2}
