"""Recurrence one step at a time, in scopes. This defines what the fused loop must compute."""

from lodtensor.ops.recurrent.backward import RecurrentGradientOp
from lodtensor.ops.recurrent.forward import Link, Memory, RecurrentOp
