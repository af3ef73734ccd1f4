"""Bytes to arrays and back, for both transports and the commands."""
