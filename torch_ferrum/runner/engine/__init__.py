"""Requests on their way to tokens: the scheduler, the KV cache's blocks, the device's step and the sampler."""
