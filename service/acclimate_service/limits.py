"""What one request, and all of them together, may ask of the server."""

MAX_BODY_BYTES = 256 * 2**20
MAX_IMAGES = 512
MAX_QUEUE = 2048
RETRY_AFTER_SECONDS = 1
