"""cuBLASLt and hipBLASLt. They share an interface, but not its numbers or its way of naming an algorithm."""
