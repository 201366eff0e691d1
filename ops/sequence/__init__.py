"""Ops that work along sequences, one file for each family."""
