"""Inputs, references, the accuracy check and the timer, shared by tests, tuner and benchmark."""
