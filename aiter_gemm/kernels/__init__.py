"""Triton kernels and their launchers. Importing any module here imports Triton."""
