"""The server: one core behind HTTP and gRPC, and the command line."""
