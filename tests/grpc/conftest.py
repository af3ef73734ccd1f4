from tests.http.repository import server  # noqa: F401
