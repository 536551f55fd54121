"""The pages for a browser. They hold no data, and use only relative URLs, so a proxy may add a prefix."""

from importlib.resources import files
from pathlib import Path

from fastapi import APIRouter, Response
from starlette.exceptions import HTTPException
from starlette.responses import FileResponse

router = APIRouter(include_in_schema=False)

_OURS = Path(__file__).parent / "static"
_SWAGGER_UI = Path(str(files("fastapi_offline") / "static"))
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_ASSETS = {
    path.name: path
    for path in (*_OURS.iterdir(), _SWAGGER_UI / "swagger-ui-bundle.js", _SWAGGER_UI / "swagger-ui.css")
    if path.suffix in _TYPES and path.suffix != ".html"
}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
# With Trusted Types required and no policy allowed, the browser refuses to parse any string as HTML.
_STRICT = f"{_POLICY}; img-src 'self'; require-trusted-types-for 'script'; trusted-types 'none'"
_FOR_SWAGGER_UI = f"{_POLICY}; img-src 'self' data:"


def _send(path: Path, policy: str = _STRICT) -> Response:
    headers = {
        "content-security-policy": policy,
        "x-content-type-options": "nosniff",
        "referrer-policy": "same-origin",
        "cache-control": "no-cache",  # or an upgraded server would be shown by the old script
    }
    return FileResponse(path, media_type=_TYPES[path.suffix], headers=headers)


@router.api_route("/", methods=["GET", "HEAD"])
async def status_page() -> Response:
    return _send(_OURS / "status.html")


@router.api_route("/docs", methods=["GET", "HEAD"])
async def docs_page() -> Response:
    return _send(_OURS / "docs.html", _FOR_SWAGGER_UI)


@router.api_route("/static/{name}", methods=["GET", "HEAD"])
async def asset(name: str) -> Response:
    if name not in _ASSETS:
        raise HTTPException(404)
    return _send(_ASSETS[name])
