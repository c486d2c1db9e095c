"""Chooses a solution for each call, and keeps the plans."""
