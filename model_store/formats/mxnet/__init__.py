"""MXNet checkpoints: a symbol in JSON, and its weights in `.params`."""
