"""What middleware must know of a request's path, before any route has matched it."""

DOCS_ASSETS = "/docs-assets"
DOCS_SCHEMA = "/docs-openapi.json"
PAGE_ASSETS = "/assets"
PROBES = ("/health/live", "/health/ready", "/v2/health/live", "/v2/health/ready")
METRICS = "/metrics"
PREVIEW = "/preview"


def is_public(path: str) -> bool:
    is_asset = path.startswith((f"{DOCS_ASSETS}/", f"{PAGE_ASSETS}/"))
    return is_asset or path in ("/", "/docs", DOCS_SCHEMA, "/openapi.json", METRICS, *PROBES)


def is_open_inference(path: str) -> bool:
    return path == "/v2" or path.startswith("/v2/")


def is_infer(path: str) -> bool:
    return is_open_inference(path) and path.endswith("/infer")


def takes_images(path: str) -> bool:
    return path in ("/predict", PREVIEW) or is_infer(path)
