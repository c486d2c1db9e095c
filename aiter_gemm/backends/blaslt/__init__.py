"""cuBLASLt and hipBLASLt share one interface. `vendors` holds all that differs between them."""
