"""Tengine: version 2 of the tmfile."""
