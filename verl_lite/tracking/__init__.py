"""Sends metrics and sample responses to TensorBoard, Weights & Biases, MLflow or a file."""
