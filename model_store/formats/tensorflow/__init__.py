"""Frozen TensorFlow 1 graphs."""
