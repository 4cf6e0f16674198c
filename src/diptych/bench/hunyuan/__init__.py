"""Measurements of HunyuanImage-3.0."""
