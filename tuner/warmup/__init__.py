"""`warmup(tune=True)`: the tuner, on a few candidates and a few values of M, for a process that is about to serve."""
