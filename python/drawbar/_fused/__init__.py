"""The config's "fused_layers". swap.py finds the places in a model where a fused form may stand in."""
