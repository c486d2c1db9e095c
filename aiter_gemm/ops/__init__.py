"""The public operations: validate tensors, describe a call, hand it to dispatch."""
