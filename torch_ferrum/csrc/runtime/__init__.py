"""The thread pool, the vector types, and the calls into the library."""
