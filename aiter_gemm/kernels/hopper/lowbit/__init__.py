"""Low-bit weights on NVIDIA Hopper. The weights are the tall operand, and are decoded straight into its registers.

These kernels are written thread by thread: a tensor has one element for each thread, and a tuple is its registers.
In a warp, lane `4 * g + t` holds rows g and g + 8 of a strip, and of each eight columns 2t and 2t + 1.
"""
