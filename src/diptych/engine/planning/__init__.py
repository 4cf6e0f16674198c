"""Decides how a model will run before any weight is read: devices, parallel degrees, placement and memory."""
