"""Rewrites of Programs, each a pattern and its replacement."""
