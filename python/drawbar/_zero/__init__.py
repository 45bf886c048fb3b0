"""ZeRO-3: parameters that are sharded over the ranks, from zero.Init on."""
