# DAPO on four nodes: clip-higher, dynamic sampling, a token-level loss and the overlong penalty.
defaults: [gsm8k, _self_]
data:
  train_batch_size: 512
  gen_batch_size: 1024
  max_response_length: 8192
actor_rollout_ref:
  model: {path: Qwen/Qwen2.5-7B}
  actor:
    ppo_mini_batch_size: 32
    clip_ratio_high: 0.28
    clip_ratio_c: 10.0
    optim: {lr_warmup_steps: 10, weight_decay: 0.1}
    fsdp_config: {fsdp_size: 8}
  rollout: {name: vllm, n: 16, tensor_model_parallel_size: 2, gpu_memory_utilization: 0.7}
algorithm:
  adv_estimator: grpo
  filter_groups: {enable: true, metric: acc, max_num_gen_batches: 10}
reward:
  reward_kwargs:
    overlong_buffer_cfg: {enable: true, len: 2048}
trainer:
  experiment_name: dapo
  nnodes: 4
  n_gpus_per_node: 8
