"""The pieces that networks are made of. Sharding, FP8 and the choice of kernels end here."""
