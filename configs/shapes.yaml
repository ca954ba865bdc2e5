# GRPO on pictures, on a laptop's CPU. recipes/shapes/run.sh draws them, and gives the reward.
defaults: [quickstart, _self_]
data:
  train_files: data/shapes/train.jsonl
  val_files: [data/shapes/test.jsonl, data/shapes/shuffled.jsonl]
  answer_key: answer
  max_prompt_length: 96
  max_response_length: 4
  mm_processor_kwargs: {do_image_splitting: false}  # A picture is then one tile of 64 tokens, and not 17.
actor_rollout_ref:
  model: {path: HuggingFaceTB/SmolVLM-256M-Instruct}
  actor: {freeze_vision_tower: true}
  rollout:
    val_kwargs: {n: 4}
trainer:
  experiment_name: shapes
  total_training_steps: 16
  test_freq: 16
