"""Coverage-guided fuzzing of the readers and the request decoders. See docs/security.md."""
