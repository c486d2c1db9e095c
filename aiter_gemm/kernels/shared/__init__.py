"""What the product kernels have in common: arguments, main loops, split-K's reduction and the epilogue."""
