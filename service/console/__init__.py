"""The console's own files. They hold no data, so they need no key; the page asks for one."""

from pathlib import Path

from starlette.requests import Request
from starlette.responses import FileResponse

_FOLDER = Path(__file__).parent / "static"
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {"content-security-policy": _POLICY, "referrer-policy": "no-referrer", "cache-control": "no-cache"}

FILES = {
    "/" if file.name == "index.html" else f"/console/{file.name}": file
    for file in _FOLDER.iterdir()
    if file.suffix in _TYPES
}


async def serve_file(request: Request) -> FileResponse:
    file = FILES[request.scope["path"]]
    return FileResponse(file, headers=_HEADERS, media_type=_TYPES[file.suffix])
