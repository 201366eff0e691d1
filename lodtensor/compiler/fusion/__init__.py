"""From a step net to a fused loop, forward and backward."""
