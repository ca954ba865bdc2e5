# GRPO teaches SmolLM2-135M-Instruct to hand a product to a calculator and to report the result, on a laptop's CPU.
data:
  train_files: ${configs_dir:}/tasks/calculator/train.jsonl
  val_files: ${configs_dir:}/tasks/calculator/test.jsonl
  train_batch_size: 4
  max_prompt_length: 96
  max_response_length: 48
actor_rollout_ref:
  model:
    path: HuggingFaceTB/SmolLM2-135M-Instruct
    enable_gradient_checkpointing: false
  actor:
    ppo_mini_batch_size: ${data.train_batch_size}
    optim: {lr: 2.0e-5}
  rollout:
    n: 8
    val_kwargs: {do_sample: true, temperature: 1.0, n: 2}
    multi_turn:
      function_tool_path: ${configs_dir:}/tasks/calculator/tools.py
      format: brackets
      tool_prompt: none  # The prompts explain the tool, because this model's template cannot.
      max_assistant_turns: 2
      max_turn_length: 16
algorithm:
  adv_estimator: grpo
reward:
  custom_reward_function:
    path: ${configs_dir:}/tasks/calculator/reward.py
trainer:
  project_name: laptop
  experiment_name: calculator
  total_training_steps: 16
  test_freq: 16
