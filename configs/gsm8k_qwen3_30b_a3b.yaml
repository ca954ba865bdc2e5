# GRPO on a mixture of experts, on two nodes of eight 80 GB GPUs. The pre-flight chooses how the experts are spread.
defaults: [gsm8k, _self_]
data:
  max_response_length: 7680
actor_rollout_ref:
  model: {path: Qwen/Qwen3-30B-A3B}
  rollout: {name: vllm, n: 8, tensor_model_parallel_size: 4}
algorithm:
  adv_estimator: grpo
trainer:
  experiment_name: qwen3_30b_a3b
  nnodes: 2
  n_gpus_per_node: 8
