# The defaults of `python -m verl_lite.main_sft`, in the schema's own names. See docs/sft.md.
sft:
  enable: true
data:
  train_files: ~/data/gsm8k/train.parquet
  val_files: null
  train_batch_size: 256
actor_rollout_ref:
  actor:
    ppo_mini_batch_size: ${data.train_batch_size}
    use_dynamic_bsz: true
    policy_loss: {loss_mode: gpg}  # With the advantage 1 on every token, this is the cross-entropy.
    optim: {lr: 1.0e-5}  # verl's 1e-3 is too high for training every weight of a published model.
  rollout:
    name: hf
algorithm:
  adv_estimator: reinforce_plus_plus
trainer:
  project_name: gsm8k-sft
  experiment_name: test
  total_epochs: 4
