"""The libraries that we compare with."""
