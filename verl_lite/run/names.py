"""The names of the files in a run folder. docs/monitoring.md says what each holds."""

CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
SAMPLES = "samples.jsonl"
EVENTS = "events.jsonl"
WORKERS = "workers.json"
FAILURE = "failure.json"
LATEST = "latest_checkpointed_iteration.txt"
BEST = "best_checkpointed_iteration.txt"
EVALUATIONS = "evaluations"
# The loggers write these themselves.
LOGGER_RUN_IDS = {"wandb": "wandb_run_id.txt", "mlflow": "mlflow_run_id.txt"}
LOGGER_FILES = LOGGER_RUN_IDS | {"file": "file_logger.jsonl", "tensorboard": "tensorboard"}
DUMP_KEYS = ("rollout_data_dir", "validation_data_dir")
