"""A store in Redis, which several servers can share. Each change is one Lua script."""

import contextlib
import json
import logging
import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from acclimate.errors import SettingError, StateError, first_line
from acclimate.types import StreamKey
from acclimate_service.storage import (
    LEASE_SECONDS,
    TOMBSTONE_SECONDS,
    LeaseHeldError,
    LeaseLostError,
    OutOfStepError,
    Store,
    Write,
)

logger = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 3
# Redis does one thing at a time, so a large write goes ahead in pieces, which then only have to be
# named. The field _PIECES of a stream's parts lists their keys, by part.
_INLINE_BYTES, _PIECE_BYTES, _UPLOAD_SECONDS = 32 << 20, 4 << 20, 600
_PIECES = "pieces"
_READ_ATTEMPTS = 5
_HOLDER = "acclimate:holder:"
_IDENTITY = "acclimate:identity"
_CLASS_NAMES = "acclimate:class-names"
_LOSSLESS = {"appendonly": "yes", "appendfsync": "always"}
_COUNT = "acclimate:count"
_SHADOWS = "acclimate:shadows"

_ACQUIRE = """
local record, prefix, holder, lease, tombstone = KEYS[1], unpack(ARGV)
local other = redis.call('HGET', record, 'holder')
if other and other ~= holder then
    local left = redis.call('PTTL', prefix .. other)
    if left > 0 then return left end
end
-- Once a script has written, a full Redis lets it go on. Streams can so be deleted to make room.
redis.call('DEL', prefix .. holder)
redis.call('SET', prefix .. holder, 1, 'PX', lease)
if redis.call('HSET', record, 'holder', holder) == 1 then
    redis.call('EXPIRE', record, tombstone)
end
return 0
"""
_RELEASE = """
if redis.call('HGET', KEYS[1], 'holder') == ARGV[1] then
    redis.call('HSET', KEYS[1], 'holder', '')
end
"""
# Redis refuses a script for lack of memory only at its first write, which must be one that grows.
_WRITE = """
local record, parts, summaries, count = unpack(KEYS)
local holder, base, name, summary, tombstone = unpack(ARGV, 1, 5)
local large = cjson.decode(redis.call('HGET', parts, 'pieces') or '{}')
local uploaded = cjson.decode(ARGV[6])
if (redis.call('HGET', record, 'holder') or holder) ~= holder then return -1 end
if base ~= '' then
    if redis.call('HGET', record, 'version') ~= base then return -2 end
    if redis.call('EXISTS', parts) == 0 then return -2 end
    for _, pieces in pairs(large) do
        if redis.call('EXISTS', unpack(pieces)) < #pieces then return -2 end
    end
end
-- A piece that does not expire is gone, or this is the repeat of a write that took effect.
for _, pieces in pairs(uploaded) do
    for _, piece in ipairs(pieces) do
        if redis.call('TTL', piece) < 0 then return -2 end
    end
end
if summary ~= '' then redis.call('HSET', record, 'holder', holder) end
local function discard(part)
    if large[part] then redis.call('UNLINK', unpack(large[part])) end
    large[part] = nil
end
if base == '' then
    redis.call('UNLINK', parts)
    for part in pairs(large) do discard(part) end
end
for at = 7, #ARGV, 2 do
    discard(ARGV[at])
    if ARGV[at + 1] == '' then redis.call('HDEL', parts, ARGV[at])
    else redis.call('HSET', parts, ARGV[at], ARGV[at + 1]) end
end
for part, pieces in pairs(uploaded) do
    for _, piece in ipairs(pieces) do redis.call('PERSIST', piece) end
    large[part] = pieces
end
if next(large) then redis.call('HSET', parts, 'pieces', cjson.encode(large))
else redis.call('HDEL', parts, 'pieces') end
if summary == '' then
    redis.call('DECRBY', count, redis.call('HDEL', summaries, name))
    redis.call('HSET', record, 'holder', holder)
    redis.call('EXPIRE', record, tombstone)
else
    redis.call('INCRBY', count, redis.call('HSET', summaries, name, summary))
    redis.call('PERSIST', record)
end
return redis.call('HINCRBY', record, 'version', 1)
"""
_REFUSALS = {-1: LeaseLostError, -2: OutOfStepError}


class RedisStore(Store):
    def __init__(self, address: str) -> None:
        try:
            self._redis: Any = redis.Redis.from_url(
                address,
                # In a URL, some of its characters would have to be escaped.
                password=os.environ.get("ACCLIMATE_REDIS_PASSWORD") or None,
                socket_timeout=_TIMEOUT_SECONDS,
                socket_connect_timeout=_TIMEOUT_SECONDS,
                # Once, for a connection that a restart of Redis has left dead.
                retry=Retry(NoBackoff(), 1, (redis.ConnectionError,)),
            )
        except ValueError:
            raise SettingError("Write --state as redis://[:password@]host:port/database.") from None
        with self._translate_errors():
            self._redis.ping()
            policy = self._redis.info("memory").get("maxmemory_policy", "noeviction")
            if policy != "noeviction":
                logger.warning(
                    "Redis has the maxmemory-policy %s, and can evict streams with their labels: "
                    "set it to noeviction.",
                    policy,
                )
            # Hosted Redis often withholds CONFIG.
            with contextlib.suppress(redis.ResponseError):
                if not self._redis.config_get("append*").items() >= _LOSSLESS.items():
                    logger.warning(
                        "Redis can lose acknowledged labels if it crashes: "
                        "run it with `appendonly yes` and `appendfsync always`."
                    )

    def __str__(self) -> str:
        """Without the password."""
        settings = self._redis.get_connection_kwargs()
        return f"Redis at {settings.get('host')}:{settings.get('port', 6379)}"

    def claim(self, identity: str) -> str:
        return self._claim(_IDENTITY, identity)

    def claim_class_names(self, names: str) -> str:
        return self._claim(_CLASS_NAMES, names)

    def read_claims(self) -> tuple[str | None, str | None]:
        with self._translate_errors():
            identity, names = self._redis.mget(_IDENTITY, _CLASS_NAMES)
        return identity and identity.decode(), names and names.decode()

    def ping(self) -> str:
        with self._translate_errors():
            info = self._redis.info()
            return (
                f"{info.get('run_id')} {info.get('evicted_keys')} {self._redis.exists(_IDENTITY)}"
            )

    def renew(self, holder: str, seconds: float = LEASE_SECONDS) -> None:
        with self._translate_errors():
            if seconds:
                self._redis.set(_HOLDER + holder, 1, px=round(1000 * seconds))
            else:
                self._redis.delete(_HOLDER + holder)

    def acquire(self, key: StreamKey, holder: str) -> None:
        arguments = _HOLDER, holder, round(1000 * LEASE_SECONDS), TOMBSTONE_SECONDS
        with self._translate_errors():
            if left := self._redis.eval(_ACQUIRE, 1, _name("record", key), *arguments):
                raise LeaseHeldError(left / 1000)

    def release(self, key: StreamKey, holder: str) -> None:
        with self._translate_errors():
            self._redis.eval(_RELEASE, 1, _name("record", key), holder)

    def read(self, key: StreamKey) -> tuple[int, dict[str, bytes]]:
        """In many small steps, and again if another server has written meanwhile."""
        with self._translate_errors():
            for _ in range(_READ_ATTEMPTS):
                version = self._redis.hget(_name("record", key), "version")
                fields = self._redis.hscan_iter(_name("parts", key), count=128)
                parts = {part.decode(): content for part, content in fields}
                for part, pieces in json.loads(parts.pop(_PIECES, "{}")).items():
                    # Without an evicted piece, the part fails its checksum.
                    parts[part] = b"".join(self._redis.get(piece) or b"" for piece in pieces)
                if version == self._redis.hget(_name("record", key), "version"):
                    return int(version or 0), parts
        raise LeaseHeldError(LEASE_SECONDS)

    def write(self, key: StreamKey, holder: str, write: Write) -> int:
        keys = _name("record", key), _name("parts", key), _summaries(key.owner), _COUNT
        base = "" if write.base is None else write.base
        arguments: list[object] = [holder, base, key.name, write.summary or "", TOMBSTONE_SECONDS]
        with self._translate_errors():
            arguments.append(json.dumps(uploaded := self._upload_largest(write.parts)))
            for part, content in write.parts.items():
                arguments += [part, b"" if part in uploaded else content or b""]
            version = int(self._redis.eval(_WRITE, len(keys), *keys, *arguments))
        if version in _REFUSALS:
            raise _REFUSALS[version]
        return version

    def scrub(self) -> None:
        """Redis writes its files anew in the background. Hosted ones often refuse this."""
        with self._translate_errors():
            kinds = self._redis.info("persistence")
            commands = [["BGREWRITEAOF"]] * bool(kinds.get("aof_enabled"))
            commands += [["BGSAVE", "SCHEDULE"]] * bool(kinds.get("rdb_saves"))
            for command in commands:
                try:
                    self._redis.execute_command(*command)
                except redis.ResponseError as error:
                    logger.warning(
                        "Redis's files hold erased data until their next rewrite: %s", error
                    )

    def list_owners(self) -> list[str]:
        with self._translate_errors():
            keys = {key.decode() for key in self._redis.scan_iter(_summaries("*"), count=10_000)}
        return [key.removeprefix(_summaries("")) for key in keys]

    def list_names(self, owner: str) -> list[str]:
        with self._translate_errors():
            return [name.decode() for name in self._redis.hkeys(_summaries(owner))]

    def read_summaries(self, owner: str, names: Sequence[str]) -> dict[str, str]:
        with self._translate_errors():
            found = self._redis.hmget(_summaries(owner), names) if names else []
        return {
            name: each.decode(errors="replace")
            for name, each in zip(names, found, strict=True)
            if each
        }

    def summarise(self, key: StreamKey) -> str | None:
        """Empty, as a damaged one is, where Redis has evicted it and kept the parts."""
        with self._translate_errors():
            summary = super().summarise(key)
            return summary or ("" if self._redis.exists(_name("parts", key)) else None)

    def read_shadows(self) -> dict[str, bool]:
        with self._translate_errors():
            return {
                owner.decode(): on == b"1" for owner, on in self._redis.hgetall(_SHADOWS).items()
            }

    def write_shadow(self, owner: str, shadow: bool | None) -> None:
        with self._translate_errors():
            if shadow is None:
                self._redis.hdel(_SHADOWS, owner)
            else:
                self._redis.hset(_SHADOWS, owner, int(shadow))

    def count(self) -> int:
        with self._translate_errors():
            return int(self._redis.get(_COUNT) or 0)

    def count_owned(self, owner: str) -> int:
        with self._translate_errors():
            return int(self._redis.hlen(_summaries(owner)))

    def measure_bytes(self) -> int:
        with self._translate_errors():
            return int(self._redis.info("memory").get("used_memory", 0))

    def close(self) -> None:
        self._redis.close()

    def _upload_largest(self, parts: Mapping[str, bytes | None]) -> dict[str, list[str]]:
        """Until the rest is small. The pieces expire, unless the write takes effect."""
        contents = {part: memoryview(content) for part, content in parts.items() if content}
        left, uploaded = sum(map(len, contents.values())), dict[str, list[str]]()
        try:
            for part, content in sorted(contents.items(), key=lambda pair: -len(pair[1])):
                if left <= _INLINE_BYTES:
                    break
                for start in range(0, len(content), _PIECE_BYTES):
                    uploaded.setdefault(part, []).append(f"acclimate:piece:{secrets.token_hex(16)}")
                    piece = content[start : start + _PIECE_BYTES]
                    self._redis.set(uploaded[part][-1], piece, ex=_UPLOAD_SECONDS)
                left -= len(content)
        except redis.ResponseError:
            # Redis is full, and these must not keep smaller writes out.
            self._redis.unlink(*(piece for pieces in uploaded.values() for piece in pieces))
            raise
        return uploaded

    def _claim(self, key: str, value: str) -> str:
        with self._translate_errors():
            # A full Redis refuses even a SETNX that would change nothing.
            if not self._redis.exists(key):
                self._redis.setnx(key, value)
            return str(self._redis.get(key).decode(errors="replace"))

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except redis.RedisError as error:
            raise StateError(f"Cannot use {self} ({first_line(error)}).") from error


def _name(kind: str, key: StreamKey) -> str:
    return f"acclimate:{kind}:{json.dumps(key)}"


def _summaries(owner: str) -> str:
    return f"acclimate:streams:{owner}"
