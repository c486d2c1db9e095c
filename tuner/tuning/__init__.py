"""The search for each shape's fastest solution, and the processes that run it."""
