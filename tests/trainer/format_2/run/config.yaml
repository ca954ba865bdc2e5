# This checksum tells whether trainer.default_local_dir has been edited: 4339d5b4
data:
  train_files:
  - /tmp/example/train.jsonl
  val_files: null
  train_max_samples: -1
  val_max_samples: -1
  prompt_key: prompt
  answer_key: null
  ground_truth_as: text
  encoding: null
  max_row_mb: 64
  reward_fn_key: data_source
  default_data_source: default
  use_chat_template: null
  apply_chat_template_kwargs: {}
  max_prompt_length: 8
  max_response_length: 6
  filter_overlong_prompts: false
  truncation: error
  train_batch_size: 8
  gen_batch_size: null
  shuffle: true
  seed: null
  map_function:
    path: null
    name: map_row
    kwargs: {}
  custom_cls:
    path: null
    name: null
  sampler:
    class_path: null
    class_name: null
    kwargs: {}
actor_rollout_ref:
  model:
    path: /tmp/example/model
    trust_remote_code: false
    override_config: {}
    tokenizer_path: null
    custom_chat_template: null
    external_lib: null
    enable_gradient_checkpointing: true
    lora_rank: 0
    lora_alpha: 16
    target_modules: all-linear
    exclude_modules: null
    lora_adapter_path: null
  actor:
    ppo_mini_batch_size: 8
    ppo_micro_batch_size: null
    ppo_micro_batch_size_per_gpu: null
    use_dynamic_bsz: false
    ppo_max_token_len_per_gpu: 16384
    ulysses_sequence_parallel_size: 1
    use_torch_compile: null
    ppo_epochs: 1
    shuffle: false
    clip_ratio: 0.2
    clip_ratio_low: 0.2
    clip_ratio_high: 0.2
    clip_ratio_c: 3.0
    tau_pos: 1.0
    tau_neg: 1.05
    loss_agg_mode: token-mean
    loss_scale_factor: null
    entropy_coeff: 0.0
    use_kl_loss: false
    kl_loss_coef: 0.001
    kl_loss_type: low_var_kl
    router_aux_loss_coef: 0.0
    policy_loss:
      loss_mode: vanilla
      loss_kwargs: {}
      clip_cov_ratio: 0.0002
      clip_cov_lb: 1.0
      clip_cov_ub: 5.0
      kl_cov_ratio: 0.0002
      ppo_kl_coef: 0.1
    optim:
      lr: 0.001
      betas:
      - 0.9
      - 0.999
      weight_decay: 0.01
      clip_grad: 1.0
      lr_warmup_steps: -1
      lr_warmup_steps_ratio: 0.0
      lr_scheduler_type: constant
      min_lr_ratio: 0.0
      num_cycles: 0.5
    fsdp_config:
      fsdp_size: -1
      param_offload: false
      optimizer_offload: false
      reshard_after_forward: true
      keep_gathered: null
      use_torch_compile: null
    checkpoint:
      save_contents:
      - model
      - optimizer
      - extra
  ref:
    log_prob_micro_batch_size: null
    log_prob_micro_batch_size_per_gpu: null
    log_prob_use_dynamic_bsz: false
    log_prob_max_token_len_per_gpu: 16384
    model:
      path: null
    ulysses_sequence_parallel_size: 1
    use_torch_compile: null
    fsdp_config:
      fsdp_size: -1
      param_offload: false
      optimizer_offload: false
      reshard_after_forward: true
      keep_gathered: null
      use_torch_compile: null
  rollout:
    log_prob_micro_batch_size: null
    log_prob_micro_batch_size_per_gpu: null
    log_prob_use_dynamic_bsz: false
    log_prob_max_token_len_per_gpu: 16384
    'n': 4
    do_sample: true
    temperature: 1.0
    top_k: -1
    top_p: 1.0
    name: hf
    ignore_eos: false
    stop: null
    max_num_seqs: 256
    max_num_batched_tokens: 8192
    kv_cache_gb: null
    tensor_model_parallel_size: 1
    gpu_memory_utilization: 0.5
    max_model_len: null
    enforce_eager: false
    enable_chunked_prefill: true
    enable_prefix_caching: true
    free_cache_engine: true
    weight_sync_tolerance: null
    nnodes: 0
    n_gpus_per_node: null
    checkpoint_engine:
      update_weights_bucket_megabytes: 2048
    engine_kwargs:
      vllm: {}
    multi_turn:
      enable: false
      function_tool_path: null
      tool_config_path: null
      environment:
        path: null
        name: null
        kwargs: {}
      format: null
      tool_prompt: template
      max_assistant_turns: null
      max_user_turns: null
      max_turn_length: null
      max_parallel_calls: 1
      max_tool_response_length: 256
      tool_response_truncate_side: middle
      timeout_s: 60
      on_error: fail
      max_concurrency: 256
      num_workers: 8
    val_kwargs:
      'n': 1
      do_sample: false
      temperature: 0.0
      top_k: -1
      top_p: 1.0
critic:
  ppo_mini_batch_size: 8
  ppo_micro_batch_size: null
  ppo_micro_batch_size_per_gpu: null
  forward_micro_batch_size: null
  forward_micro_batch_size_per_gpu: null
  use_dynamic_bsz: false
  ppo_max_token_len_per_gpu: 32768
  forward_max_token_len_per_gpu: 32768
  ulysses_sequence_parallel_size: 1
  use_torch_compile: null
  ppo_epochs: 1
  shuffle: false
  cliprange_value: 0.5
  loss_agg_mode: token-mean
  model:
    path: /tmp/example/model
    trust_remote_code: false
    override_config: {}
    enable_gradient_checkpointing: true
  optim:
    lr: 1.0e-05
    betas:
    - 0.9
    - 0.999
    weight_decay: 0.01
    clip_grad: 1.0
    lr_warmup_steps: -1
    lr_warmup_steps_ratio: 0.0
    lr_scheduler_type: constant
    min_lr_ratio: 0.0
    num_cycles: 0.5
  fsdp:
    fsdp_size: -1
    param_offload: false
    optimizer_offload: false
    reshard_after_forward: true
    keep_gathered: null
    use_torch_compile: null
reward:
  timeout_s: 60
  on_error: fail
  num_workers: 8
  max_concurrency: null
  use_threads: false
  max_retries: 0
  retry_backoff_s: 1.0
  keep_special_tokens: false
  custom_reward_function:
    path: /tmp/example/rewards.py
    name: varied
    weights: null
    reward_kwargs: {}
  reward_manager:
    name: naive
  reward_kwargs:
    max_resp_len: 6
    overlong_buffer_cfg:
      enable: false
      len: 0
      penalty_factor: 1.0
  reward_model:
    enable: false
    model_path: null
    trust_remote_code: false
    label: -1
    output: logit
    add_rule_reward: null
    max_length: null
    micro_batch_size: null
    micro_batch_size_per_gpu: null
    use_dynamic_bsz: false
    forward_max_token_len_per_gpu: 32768
    fsdp:
      fsdp_size: -1
      param_offload: false
      optimizer_offload: false
      reshard_after_forward: true
      keep_gathered: null
algorithm:
  adv_estimator: grpo
  adv_kwargs: {}
  extra_passes: []
  gdpo_reward_keys: null
  gdpo_reward_weights: null
  gamma: 1.0
  lam: 1.0
  norm_adv_by_std_in_grpo: true
  use_kl_in_reward: false
  kl_penalty: kl
  kl_ctrl:
    type: fixed
    kl_coef: 0.001
    target_kl: 0.1
    horizon: 10000
  filter_groups:
    enable: false
    metric: reward
    max_num_gen_batches: 0
  rollout_correction:
    rollout_is: token
    rollout_is_threshold: 2.0
    rollout_is_batch_normalize: false
    rollout_rs: null
    rollout_rs_threshold: null
    bypass_mode: false
    loss_type: ppo_clip
distillation:
  enabled: false
  teacher_models: {}
  teacher_key: data_source
  distillation_loss:
    loss_mode: k3
    topk: 32
    use_task_rewards: true
    distillation_loss_coef: 1.0
    loss_max_clamp: null
    log_prob_min_clamp: null
    use_policy_gradient: false
    policy_loss_mode: vanilla
    clip_ratio: 0.2
    clip_ratio_low: 0.2
    clip_ratio_high: 0.2
trainer:
  project_name: verl_examples
  experiment_name: gsm8k
  default_local_dir: /tmp/example/run
  device: cpu
  precision: fp32
  use_triton: null
  nnodes: 1
  n_gpus_per_node: 1
  seed: 1
  total_epochs: 30
  total_training_steps: 3
  critic_warmup: 0
  val_before_train: false
  val_only: false
  pass_threshold: 1.0
  test_freq: -1
  save_freq: 2
  max_actor_ckpt_to_keep: null
  best_checkpoint_metric: null
  best_checkpoint_mode: max
  resume_mode: auto
  resume_from_path: null
  max_restarts: 0
  logger:
  - console
  log_val_generations: 0
  rollout_data_dir: null
  validation_data_dir: null
  v1:
    trainer_mode: colocate_async
    colocate_async:
      num_warmup_batches: 1
    separate_async:
      num_warmup_batches: 1
      parameter_sync_step: null
    sampler:
      max_off_policy_threshold: 8
      max_off_policy_strategy: wait
global_profiler:
  steps: null
  save_path: null
watchdog:
  warn_after_s: 60
  stall_timeout_s: 300
  startup_timeout_s: 1800
  cluster_timeout_s: 60
  max_nonfinite_updates: 3
ray_kwargs:
  ray_init:
    runtime_env:
      env_vars: {}
