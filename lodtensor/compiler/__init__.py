"""`cell` and `compile`, the passes, and lowering a step net to a fused loop."""
