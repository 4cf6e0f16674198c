"""Decides how a model runs before anything is loaded: its devices, parallel degrees, precision and memory."""
