"""Metal shaders for the MPS device, and their planners."""
