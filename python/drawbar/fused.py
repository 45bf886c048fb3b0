"""The table of the model families whose layers Drawbar fuses. docs/fused.md says how to add one."""

from drawbar._fused.families import FAMILIES, Plugin

__all__ = ["FAMILIES", "Plugin"]
