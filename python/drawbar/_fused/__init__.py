"""The config's "fused_layers". swap.py says which layers get which forward."""
