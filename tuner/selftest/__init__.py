"""`aiter-gemm selftest`: everything that the first owner of a card can tell us about it, in one file."""
