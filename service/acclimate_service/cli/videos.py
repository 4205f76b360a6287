"""Reads the frames of a video file or an RTSP camera, through OpenCV's FFmpeg."""

import contextlib
import os
import queue
import shutil
import tempfile
import threading
from collections.abc import Generator, Iterator
from itertools import count
from pathlib import Path, PurePath
from typing import Any

from acclimate import ImageError, SettingError, locate
from acclimate.options import hide_password

type Frame = tuple[int, Any]
"""Its number from 0, and its RGB pixels."""

_SUFFIXES = (
    ".mp4",
    ".m4v",
    ".mov",
    ".avi",
    ".mkv",
    ".webm",
    ".mpg",
    ".mpeg",
    ".ts",
    ".mts",
    ".wmv",
)
_TIMEOUT_MS = 15_000
_NEWEST_KEPT = 8


def is_live(source: str) -> bool:
    return source.lower().startswith(("rtsp://", "rtsps://"))


def is_video(source: str) -> bool:
    return is_live(source) or PurePath(source).suffix.lower() in _SUFFIXES


def read_frames(source: str, fps: float | None = None) -> Generator[Frame]:
    """At most `fps` for each second of video. A camera's are dropped while nobody takes them."""
    if is_live(source):
        yield from _keep_newest(_decode(source, source, fps))
        return
    with contextlib.ExitStack() as stack:
        if not isinstance(path := locate(source), Path):
            # FFmpeg has to seek.
            copy = stack.enter_context(tempfile.NamedTemporaryFile(suffix=path.suffix))
            try:
                shutil.copyfileobj(stack.enter_context(path.open("rb")), copy)
            except Exception as error:  # Each protocol's library has errors of its own.
                raise ImageError(f"cannot be read ({type(error).__name__})") from error
            copy.flush()
            path = Path(copy.name)
        yield from _decode(source, str(path.absolute()), fps)


def _decode(source: str, address: str, fps: float | None) -> Iterator[Frame]:
    # Its own messages would show a camera's password.
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
    try:
        import cv2
    except ImportError as error:
        raise SettingError(
            f"{hide_password(source)} needs OpenCV ({error}): in the clone, run "
            "`pip install -e '.[video]'`."
        ) from error
    limits = [
        cv2.CAP_PROP_OPEN_TIMEOUT_MSEC,
        _TIMEOUT_MS,
        cv2.CAP_PROP_READ_TIMEOUT_MSEC,
        _TIMEOUT_MS,
    ]
    video, due = cv2.VideoCapture(address, cv2.CAP_FFMPEG, limits), 0
    try:
        for number in count():
            if not video.grab():
                break
            # Half a millisecond allows for rounded timestamps.
            turn = int((video.get(cv2.CAP_PROP_POS_MSEC) + 0.5) * fps / 1000) if fps else number
            if turn >= due and (pixels := video.retrieve()[1]) is not None:
                due = turn + 1
                yield number, cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)
        if not number:
            raise ImageError("cannot be opened as a video")
        if is_live(source):
            raise ImageError(f"stopped sending after {number:,} frames")
    finally:
        video.release()


def _keep_newest(frames: Iterator[Frame]) -> Iterator[Frame]:
    waiting, stopping = queue.Queue[Frame | Exception](), threading.Event()

    def read() -> None:
        try:
            for frame in frames:
                if stopping.is_set():
                    return
                if waiting.qsize() >= _NEWEST_KEPT:
                    with contextlib.suppress(queue.Empty):
                        waiting.get_nowait()
                waiting.put(frame)
        except Exception as error:
            waiting.put(error)

    (reader := threading.Thread(target=read, daemon=True)).start()
    try:
        while not isinstance(item := waiting.get(), Exception):
            yield item
        raise item
    finally:
        stopping.set()
        reader.join()
