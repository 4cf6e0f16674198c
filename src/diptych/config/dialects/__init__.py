"""Translates the names and config files of other engines, vLLM-Omni and LightX2V, into ours."""
