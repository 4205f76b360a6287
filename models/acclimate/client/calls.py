"""Each call of the HTTP API, written once for both clients."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from numbers import Integral
from operator import index
from typing import Any, TypedDict, Unpack
from urllib.parse import quote

import httpx
from pydantic_core import to_json

from acclimate import options
from acclimate.client.exchange import Flow, exchange, parse
from acclimate.errors import BadImagesError, ImageError, RequestError, ScoresError, SettingError
from acclimate.imaging import ImageInput, as_batch, encode_image
from acclimate.types import ModelInfo, Moment, Prediction, StreamInfo, TrueLabel

_BYTES_A_REQUEST = 32 << 20


class ClientOptions(TypedDict, total=False):
    api_key: str | None
    timeout: float
    retry_seconds: float
    batch_size: int


class Calls:
    def __init__(
        self,
        url: str | None,
        *,
        api_key: str | None = None,
        timeout: float = 300,
        retry_seconds: float = 60,
        batch_size: int = 64,
    ) -> None:
        self._url = _check_url(url or os.environ.get("ACCLIMATE_URL") or options.URL)
        key = (api_key or os.environ.get("ACCLIMATE_API_KEY", "")).strip()
        if not key.isprintable():
            raise SettingError("The API key holds a line break or another unprintable character.")
        self._headers = {b"Authorization": f"Bearer {key}".encode()} if key else {}
        self.timeout = timeout
        self._retry_seconds = retry_seconds
        options.check_range("batch_size", batch_size, 1)
        self._batch_size = batch_size

    def predict(
        self,
        images: ImageInput | Iterable[ImageInput],
        *,
        stream: str = options.STREAM,
        top_k: int = options.TOP_K,
        explain: bool = False,
        learn: bool = True,
        names: Sequence[str | None] | None = None,
        logits: Any = None,
        probabilities: Any = None,
    ) -> Flow[list[Prediction]]:
        """Sends any number of images, in order, as one request after another.

        The first request with an unreadable image raises; those before it have been answered.
        """
        query = {"stream": stream, "top_k": top_k, "explain": explain, "learn": learn}
        predictions: list[Prediction] = []
        given = {"names": names, "logits": logits, "probabilities": probabilities}
        lists = {field: each for field, each in given.items() if each is not None}
        batch = as_batch(images)
        if lists:
            # Counted first, so that a mismatch is refused before anything is learned.
            batch = batch if isinstance(batch, Sized) else list(map(encode_image, batch))
            lists = {field: _check_list(field, each, len(batch)) for field, each in lists.items()}
        for part, files in self._split(batch):
            start, fields = len(predictions), {"names": files} if any(files) else {}
            fields |= {field: each[start : start + len(part)] for field, each in lists.items()}
            try:
                predictions += yield from self._predict_part(part, fields, query)
            except BadImagesError as error:
                reasons = {len(predictions) + at: why for at, why in error.reasons.items()}
                raise BadImagesError(reasons, predictions) from None
            except RequestError as error:
                error.answered = predictions
                raise
        return predictions

    def feedback(
        self, labels: Mapping[str, str | int | None], *, stream: str = options.STREAM
    ) -> Flow[StreamInfo]:
        """Sets true labels, by id or name: all of them, or none. None withdraws a label."""
        # An index may be one of numpy's integers, which JSON does not take.
        plain = [each if isinstance(each, str | None) else index(each) for each in labels.values()]
        body = {"labels": [{"id": i, "label": each} for i, each in zip(labels, plain, strict=True)]}
        reply = yield from self._send("POST", "/feedback", params={"stream": stream}, json=body)
        return parse(reply, StreamInfo)

    def labels(self, stream: str = options.STREAM) -> Flow[list[TrueLabel]]:
        """All that were given as feedback, in the order in which their images came."""
        reply = yield from self._send("GET", "/feedback", params={"stream": stream})
        return parse(reply, list[TrueLabel], "labels")

    def erase(self, image: str, *, stream: str = options.STREAM) -> Flow[None]:
        """Removes the image with this id or name from the stream and its store, with its label."""
        yield from self._send("DELETE", _locate(image, "images"), params={"stream": stream})

    def suggest(
        self,
        count: int = options.SUGGESTIONS,
        *,
        stream: str = options.STREAM,
        purpose: str = "teach",
    ) -> Flow[list[str]]:
        """The ids whose labels would teach most, or for an "audit", would measure the gain."""
        query = {"stream": stream, "count": count, "purpose": purpose}
        reply = yield from self._send("GET", "/feedback/suggestions", params=query)
        return parse(reply, list[str], "ids")

    def streams(self, search: str = "", limit: int | None = None) -> Flow[list[StreamInfo]]:
        query = {"search": search} | ({} if limit is None else {"limit": str(limit)})
        reply = yield from self._send("GET", "/streams", params=query)
        return parse(reply, list[StreamInfo], "streams")

    def describe(self, stream: str = options.STREAM) -> Flow[StreamInfo]:
        return parse((yield from self._send("GET", _locate(stream))), StreamInfo)

    def history(self, stream: str = options.STREAM) -> Flow[list[Moment]]:
        """The stream's signals over time, oldest first."""
        reply = yield from self._send("GET", "/history", params={"stream": stream})
        return parse(reply, list[Moment], "history")

    def configure(
        self, stream: str = options.STREAM, **settings: Unpack[options.Overrides]
    ) -> Flow[StreamInfo]:
        """Creates the stream if it is new, and changes the given settings. Keeps the bank."""
        given: dict[str, Any] = dict(settings)
        for name in given.keys() & {"priors", "costs"}:
            if isinstance(numbers := given[name], Mapping) and any(
                isinstance(key, Integral) for key in numbers
            ):
                given[name] = _name_indices(numbers, (yield from self.model()).labels)
        # Sets and numpy's values become plain ones, and NaN a word that the server refuses.
        text = to_json(given, inf_nan_mode="strings", fallback=_make_plain)
        reply = yield from self._send("PUT", _locate(stream), json=json.loads(text))
        return parse(reply, StreamInfo)

    def forget(self, stream: str = options.STREAM) -> Flow[None]:
        yield from self._send("DELETE", _locate(stream))

    def set_shadow(self, shadow: bool) -> Flow[None]:
        """For every stream that has no such setting of its own."""
        yield from self._send("PUT", "/settings", json={"shadow": shadow})

    def model(self) -> Flow[ModelInfo]:
        return parse((yield from self._send("GET", "/model")), ModelInfo)

    def _send(self, method: str, path: str, **content: Any) -> Flow[httpx.Response]:
        request = httpx.Request(method, self._url + path, headers=self._headers, **content)
        # As one piece: a multipart stream would be sent in hundreds.
        request.read()
        return (yield from exchange(request, self._retry_seconds))

    def _predict_part(
        self,
        part: Sequence[bytes | ImageError],
        fields: Mapping[str, Any],
        query: Mapping[str, Any],
    ) -> Flow[list[Prediction]]:
        if unread := {
            at: str(each) for at, each in enumerate(part) if isinstance(each, ImageError)
        }:
            raise BadImagesError(unread)
        files = [("images", (options.NO_FILE_NAMES[0], content)) for content in part]
        data = {field: json.dumps(each) for field, each in fields.items()}
        reply = yield from self._send("POST", "/predict", params=query, files=files, data=data)
        return parse(reply, list[Prediction], "predictions")

    def _split(
        self, images: Iterable[ImageInput]
    ) -> Iterator[tuple[list[bytes | ImageError], list[Any]]]:
        """Each request's images, and their files' names."""
        part, names, size = list[bytes | ImageError](), list[Any](), 0
        for image in images:
            names.append(options.name_file(image))
            try:
                part.append(content := encode_image(image))
                size += len(content)
            except ImageError as error:
                part.append(error)
            if len(part) == self._batch_size or size >= _BYTES_A_REQUEST:
                yield part, names
                part, names, size = [], [], 0
        if part:
            yield part, names


def _check_list(field: str, given: Any, images: int) -> list[Any]:
    if field == "names":
        return options.check_image_names(given, images)
    rows = json.loads(to_json(given, fallback=_make_plain))
    rows = rows if isinstance(rows, list) else [rows]
    rows = [rows] if images == 1 and not any(isinstance(each, list) for each in rows) else rows
    if len(rows) != images:
        raise ScoresError(f"{field} has {len(rows)} items, for {images} images.")
    return rows


def _check_url(given: str) -> str:
    url = given.strip().rstrip("/").removesuffix("/predict")
    try:
        parsed = httpx.URL(url if "://" in url else f"http://{url}")
    except httpx.InvalidURL:
        parsed = None
    if not (parsed and parsed.host):
        raise SettingError(f"{given} is not a URL: write it as http://host:8000.")
    if (parsed.port or 0) > 65535:
        raise SettingError(f"The port in {given} is too large: write it as http://host:8000.")
    return str(parsed)


def _locate(name: str, kind: str = "streams") -> str:
    # Dots too, or a stream named ".." would be read as a step up.
    return f"/{kind}/" + quote(name, safe="").replace(".", "%2E")


def _name_indices(numbers: Mapping[Any, Any], names: Sequence[str]) -> dict[Any, Any]:
    """A JSON key is text, so an index that is also a class's name goes by its own class's."""
    clashes = {at: name for at, name in enumerate(names) if str(at) in names}
    return {clashes.get(key, key): value for key, value in numbers.items()}


def _make_plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else list(value)
