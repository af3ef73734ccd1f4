"""The one form that every format is lowered to, and the tools that build it."""
