"""More of `FAMILIES` and `KINDS` for tiny_models.py, from each module here that defines them."""
