"""The modules that networks are made of.

They hide sharding, weight formats and the choice of kernels from the models.
"""
