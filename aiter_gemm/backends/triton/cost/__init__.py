"""The cost model: how long a dense product takes with each config of our kernels, and with torch."""
