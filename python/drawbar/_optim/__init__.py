"""Optimizers and learning-rate schedulers, as torch's classes."""
