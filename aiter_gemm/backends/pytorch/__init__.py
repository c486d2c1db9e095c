"""The back ends that are made of torch's operations."""
