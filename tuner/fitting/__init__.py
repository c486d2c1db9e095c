"""`aiter-gemm fit`: from the times that tuning has measured to a cost model."""
