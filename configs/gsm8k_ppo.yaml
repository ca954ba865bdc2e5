# PPO on one GPU. verl publishes 49.6 before and 56.7 after for this model and task; that is verl's figure, not ours.
defaults: [gsm8k, _self_]
data:
  max_response_length: 512
actor_rollout_ref:
  model: {path: Qwen/Qwen2.5-0.5B-Instruct}
  rollout: {gpu_memory_utilization: 0.4}
algorithm:
  adv_estimator: gae
trainer:
  experiment_name: ppo
  n_gpus_per_node: 1
