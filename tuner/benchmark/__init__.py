"""Our public calls, timed against torch and DeepGEMM."""
