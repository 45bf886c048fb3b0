"""Plugins and optimizer classes that pip has installed."""
