"""Reads images, sound and text as people save them, and prepares them for a model."""
