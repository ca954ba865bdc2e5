# Classic RLHF on a laptop: PPO with a critic and a KL penalty teaches distilgpt2 to finish film reviews kindly.
data:
  train_files: ${configs_dir:}/tasks/sentiment/train.csv
  val_files: ${configs_dir:}/tasks/sentiment/test.csv
  train_batch_size: 16
  max_prompt_length: 16
  max_response_length: 12
actor_rollout_ref:
  model:
    path: distilbert/distilgpt2
    enable_gradient_checkpointing: false
  actor:
    ppo_mini_batch_size: ${data.train_batch_size}
    optim: {lr: 3.0e-5}
  rollout:
    n: 2
    val_kwargs: {do_sample: true, temperature: 1.0, n: 4}
critic:
  model: {enable_gradient_checkpointing: false}
algorithm:
  adv_estimator: gae
  use_kl_in_reward: true
  kl_ctrl: {kl_coef: 0.01}
reward:
  reward_model:
    enable: true
    model_path: distilbert/distilbert-base-uncased-finetuned-sst-2-english
    label: POSITIVE
    output: probability
trainer:
  project_name: laptop
  experiment_name: sentiment
  total_training_steps: 24
  test_freq: 12
