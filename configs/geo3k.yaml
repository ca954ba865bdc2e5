# GRPO with a KL loss on Geometry3K, on eight 80 GB GPUs. `verl-lite data geo3k --out data/geo3k` writes the files.
defaults: [gsm8k_grpo_7b, _self_]
data:
  train_files: data/geo3k/train.parquet
  val_files: data/geo3k/test.parquet
  max_prompt_length: 1024
  max_response_length: 2048
actor_rollout_ref:
  model: {path: Qwen/Qwen2.5-VL-7B-Instruct}
trainer:
  project_name: geo3k
