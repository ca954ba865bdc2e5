# Responses of up to 30k tokens on eight GPUs. Four ranks share each sequence, so each holds at most 8,192 tokens.
defaults: [gsm8k, _self_]
data:
  train_batch_size: 64
  max_response_length: 30720
actor_rollout_ref:
  model: {path: deepseek-ai/DeepSeek-R1-Distill-Qwen-7B}
  actor:
    ppo_mini_batch_size: 32
    ulysses_sequence_parallel_size: 4
    ppo_max_token_len_per_gpu: 8192
    fsdp_config: {param_offload: true, optimizer_offload: true}
  rollout: {name: vllm, n: 8, temperature: 0.6, tensor_model_parallel_size: 2, gpu_memory_utilization: 0.8}
algorithm:
  adv_estimator: grpo
trainer:
  experiment_name: long_ulysses
  n_gpus_per_node: 8
