"""Runs AMD code objects on a CPU, one instruction at a time. docs/rocm-checks.md says how, and what that shows."""
