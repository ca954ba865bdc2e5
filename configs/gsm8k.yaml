# What the GSM8K presets share. `verl-lite data gsm8k --out data/gsm8k` writes the files.
data:
  train_files: data/gsm8k/train.parquet
  val_files: data/gsm8k/test.parquet
  train_batch_size: 256
  max_prompt_length: 512
  max_response_length: 1024
  filter_overlong_prompts: true
actor_rollout_ref:
  actor:
    ppo_mini_batch_size: 64
trainer:
  project_name: gsm8k
  total_epochs: 15
  test_freq: 10
  save_freq: 10
  max_actor_ckpt_to_keep: 2
  max_restarts: 2
