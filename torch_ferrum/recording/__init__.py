"""Capture for the back ends that have no graphs: a list of launches, with any torch ops between them."""
