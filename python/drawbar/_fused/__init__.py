"""Implements the config's "fused_layers". swap.py finds the layers of a model that a fused form can replace."""
