"""The data loader and curricula."""
