"""The web page: static files that talk to the same API as any other client."""

from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import FileResponse, HTMLResponse

from acclimate_service.http import paths

FILES = Path(__file__).parents[1] / "web"

# Nothing is loaded from another host, and no other site can frame the page.
_POLICY = (
    "default-src 'self'; img-src 'self' blob:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'"
)

router = APIRouter(include_in_schema=False)


@router.get("/")
async def open_page() -> FileResponse:
    headers = {"Content-Security-Policy": _POLICY, "Cache-Control": "no-cache"}
    return FileResponse(FILES / "index.html", headers=headers)


@router.get("/docs")
async def open_docs() -> HTMLResponse:
    """Every address is relative, since a proxy may add a prefix that the server is not told of."""
    return get_swagger_ui_html(
        openapi_url=f".{paths.DOCS_SCHEMA}",
        title="acclimate - API",
        swagger_js_url=f".{paths.DOCS_ASSETS}/swagger-ui-bundle.js",
        swagger_css_url=f".{paths.DOCS_ASSETS}/swagger-ui.css",
        swagger_favicon_url=f".{paths.PAGE_ASSETS}/icon.svg",
        swagger_ui_parameters={"tryItOutEnabled": True, "validatorUrl": None},
    )


@router.get(paths.DOCS_SCHEMA)
async def read_schema_for_docs(request: Request) -> dict[str, Any]:
    """Apart from /openapi.json, since generators of clients cannot use a relative server."""
    return {**request.app.openapi(), "servers": [{"url": "."}]}
