# GRPO with LoRA on one GPU. The reference is the same model with the adapter off.
defaults: [gsm8k, _self_]
data:
  train_batch_size: 64
actor_rollout_ref:
  model: {path: Qwen/Qwen2.5-1.5B-Instruct, lora_rank: 32, lora_alpha: 32}
  actor:
    ppo_mini_batch_size: 32
    ppo_max_token_len_per_gpu: 8192
    use_kl_loss: true
    optim: {lr: 3.0e-5}
  rollout: {n: 8, gpu_memory_utilization: 0.4}
algorithm:
  adv_estimator: grpo
trainer:
  experiment_name: lora
  n_gpus_per_node: 1
