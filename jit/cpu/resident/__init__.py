"""Scans with no product. One kernel runs a sequence through all its steps, with the state at hand.

A matrix runs in strips that fit the first cache, and a few numbers stay in registers.
"""
