"""Keeps weights in host memory and brings them to the GPU for the work that needs them."""
