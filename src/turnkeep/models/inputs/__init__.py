"""Adaptation of tool schemas, property names and media to what a model's provider accepts."""
