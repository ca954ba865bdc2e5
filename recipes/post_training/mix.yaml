data:
  train_batch_size: 6
  max_prompt_length: 48
  max_response_length: 96
  sources:
    addition:  # A scorer.
      train_files: ${configs_dir:}/tasks/addition/train.jsonl
      val_files: ${configs_dir:}/tasks/addition/test.jsonl
      val_max_samples: 32
      max_response_length: 12
      reward:
        custom_reward_function: {path: "${configs_dir:}/tasks/addition/reward.py"}
    products:  # A tool.
      generator: {path: &tasks "${configs_dir:}/../recipes/post_training/tasks.py", name: products, train_rows: 256, val_rows: 32}
      reward:
        custom_reward_function: {path: "${configs_dir:}/tasks/calculator/reward.py"}
      multi_turn:
        function_tool_path: ${configs_dir:}/tasks/calculator/tools.py
        tool_prompt: none
        max_turn_length: 40
    doors:  # An environment.
      generator: {path: *tasks, name: doors, train_rows: 256, val_rows: 32}
      multi_turn:
        environment: {path: *tasks, name: Doors}
        max_turn_length: 8
actor_rollout_ref:
  model:
    path: checkpoints/post_training/warm_start
    enable_gradient_checkpointing: false
  actor:
    ppo_mini_batch_size: ${data.train_batch_size}
    loss_agg_mode: seq-mean-token-mean  # Or the source with the longest responses would outweigh the others.
    optim: {lr: 1.0e-5}
  rollout:
    n: 8
    val_kwargs: {do_sample: true, temperature: 1.0, n: 2}
    multi_turn: {max_assistant_turns: 2}
algorithm:
  adv_estimator: grpo
trainer:
  project_name: post_training
  experiment_name: mix
  total_training_steps: 16
  test_freq: 16
