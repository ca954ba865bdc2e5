# GRPO teaches SmolLM2-135M-Instruct to answer a sum briefly and stop. It takes a few minutes on a laptop's CPU.
data:
  train_files: ${configs_dir:}/tasks/addition/train.jsonl
  val_files: ${configs_dir:}/tasks/addition/test.jsonl
  train_batch_size: 4
  max_prompt_length: 48
  max_response_length: 12
actor_rollout_ref:
  model:
    path: HuggingFaceTB/SmolLM2-135M-Instruct
    enable_gradient_checkpointing: false
  actor:
    ppo_mini_batch_size: ${data.train_batch_size}
    optim:
      lr: 5.0e-6  # At 2e-5 the entropy is gone by step 10, and the score then wanders.
  rollout:
    n: 8
    val_kwargs:  # Validate as it trains: by sampling.
      do_sample: true
      temperature: 1.0
      n: 2
algorithm:
  adv_estimator: grpo
reward:
  custom_reward_function:
    path: ${configs_dir:}/tasks/addition/reward.py
trainer:
  project_name: quickstart
  experiment_name: addition
  total_training_steps: 24
  test_freq: 12
