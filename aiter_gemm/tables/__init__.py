"""Tuning tables and shape lists as data: read, layer, look up, write."""
