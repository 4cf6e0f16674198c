"""Measurements of the families that diffusers runs too: GLM-Image and Z-Image."""
