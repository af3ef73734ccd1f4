"""The HTTP transport."""

from service.http.app import HttpListener

__all__ = ["HttpListener"]
