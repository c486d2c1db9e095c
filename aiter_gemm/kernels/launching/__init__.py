"""From a launch's description to machine code, and from there to the driver."""
