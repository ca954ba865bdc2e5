data:
  train_files: data/post_training/calls.jsonl
  train_batch_size: 8
  multi_turn: {tool_prompt: none}  # This model's template knows no tools, so calls are written as Hermes' are.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  enable_gradient_checkpointing: false
optim:
  lr: 5.0e-5
trainer:
  project_name: post_training
  experiment_name: warm_start
  total_epochs: 1
