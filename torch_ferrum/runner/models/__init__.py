"""The decoder, its layers, and what each family's config means."""
