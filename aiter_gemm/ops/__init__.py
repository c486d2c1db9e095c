"""The public functions, and the one call path that they all take."""
