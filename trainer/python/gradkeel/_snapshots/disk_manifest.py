"""The bytes of a save's manifest and of its parts' receipts, as docs/checkpoint-format.md gives them. Pure functions.

What is decoded is untrusted. It names no files, and anything but what `encode_*` could have made raises ValueError
with the reason.
"""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from .parts import Save

VERSION = 1
LARGEST_MANIFEST = 16 << 20  # over 200,000 ranks
LARGEST_RECEIPT = 4 << 10

_FORMAT = "gradkeel-checkpoint"
_LONGEST_NUMBER = 20


class PartSummary(NamedTuple):
    size: int
    crc32: int


class LaterVersion(Exception):
    """Its argument is the manifest's version."""


def encode_manifest(save: Save, parts: Sequence[PartSummary]) -> bytes:
    fields = {"format": _FORMAT, "version": VERSION, "save": str(save), "step": save.step, "ranks": len(parts)}
    return _with_checksum({**fields, "parts": [_fields_of(part) for part in parts]})


def decode_manifest(data: bytes, save: Save) -> list[PartSummary]:
    """The parts, by rank. Raises LaterVersion before it looks at anything else, which a later version may change."""
    fields = _parse(data)
    version = fields.get("version")
    if type(version) is int and version > VERSION:
        raise LaterVersion(version)
    _check(fields, save)
    if fields.get("format") != _FORMAT or _number(fields, "version") != VERSION:
        raise ValueError("it is not a gradkeel manifest")
    parts = fields.get("parts")
    if not isinstance(parts, list) or not parts or len(parts) != _number(fields, "ranks"):
        raise ValueError("it does not list one part for each rank")
    if _number(fields, "step") != save.step:
        raise ValueError("its step is not the one in its folder's name")
    return [_summary_of(part) for part in parts]


def encode_receipt(save: Save, rank: int, ranks: int, part: PartSummary) -> bytes:
    return _with_checksum({"save": str(save), "rank": rank, "ranks": ranks, **_fields_of(part)})


def decode_receipt(data: bytes, save: Save, rank: int) -> tuple[int, PartSummary]:
    """The save's number of ranks, and that rank's part."""
    fields = _parse(data)
    _check(fields, save)
    if not _number(fields, "rank") == rank < _number(fields, "ranks"):
        raise ValueError("it is another rank's")
    return fields["ranks"], _summary_of(fields)


def _fields_of(part: PartSummary) -> dict[str, Any]:
    return {"bytes": part.size, "crc32": f"{part.crc32:08x}"}


def _summary_of(fields: Any) -> PartSummary:
    crc32 = fields.get("crc32") if isinstance(fields, dict) else None
    if not isinstance(crc32, str) or not re.fullmatch("[0-9a-f]{8}", crc32):
        raise ValueError("a part has no checksum")
    return PartSummary(_number(fields, "bytes"), int(crc32, 16))


def _number(fields: dict[str, Any], name: str) -> int:
    value = fields.get(name)
    if type(value) is not int or value < 0:
        raise ValueError(f'its "{name}" is not a whole number')
    return value


def _checksum(fields: dict[str, Any]) -> str:
    """Of the values, so that a change of indentation or of line ends does no harm."""
    return f"{zlib.crc32(json.dumps(fields, sort_keys=True, separators=(',', ':')).encode()):08x}"


def _with_checksum(fields: dict[str, Any]) -> bytes:
    return json.dumps({**fields, "checksum": _checksum(fields)}, indent=1).encode() + b"\n"


def _check(fields: dict[str, Any], save: Save) -> None:
    try:
        matches = fields.pop("checksum", None) == _checksum(fields)
    except RecursionError:
        matches = False
    if not matches:
        raise ValueError("it has been altered: its checksum does not match")
    if fields.get("save") != str(save):
        raise ValueError("it belongs to another save than its folder's name says")


def _parse(data: bytes) -> dict[str, Any]:
    try:
        fields = json.loads(data.decode(), parse_int=_short_int)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise ValueError("it is truncated or altered: it is not a JSON object")
    return fields


def _short_int(digits: str) -> int:
    if len(digits) > _LONGEST_NUMBER:  # `int` takes quadratic time
        raise ValueError
    return int(digits)
