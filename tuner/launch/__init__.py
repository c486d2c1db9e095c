"""The outside of `aiter-gemm run`: the command's process, and the summary. Nothing here touches a GPU."""
