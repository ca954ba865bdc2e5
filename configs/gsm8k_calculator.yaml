# GRPO on GSM8K with a calculator that the model may call, on eight 80 GB GPUs.
defaults: [gsm8k_grpo_7b, _self_]
actor_rollout_ref:
  rollout:
    multi_turn:
      function_tool_path: ${configs_dir:}/tasks/calculator/tools.py
      max_assistant_turns: 8
      max_parallel_calls: 4
      max_turn_length: 512
trainer:
  experiment_name: calculator
