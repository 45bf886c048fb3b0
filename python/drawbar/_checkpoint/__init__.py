"""Checkpoints, and the model's weights as whole tensors."""
