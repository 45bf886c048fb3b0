"""The engine, and what it needs to know of a torch.nn.Module."""
