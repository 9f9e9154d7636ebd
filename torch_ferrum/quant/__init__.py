"""Packed weight formats: the internal layouts, and the ways into them."""
