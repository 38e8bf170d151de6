"""As much of gRPC and protocol buffers as a kubelet's plugins need: messages of text and of other messages."""

from collections import defaultdict
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from grpclib.const import Cardinality, Handler
from grpclib.encoding.base import CodecBase
from grpclib.server import Server, Stream

Call = Stream[bytes, bytes]
Method = Callable[[Call], Awaitable[None]]
VARINT, LENGTH_DELIMITED = 0, 2


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def _take_varint(data: bytes) -> tuple[int, bytes]:
    length = next(at for at, byte in enumerate(data) if byte < 0x80) + 1
    return sum((byte & 0x7F) << 7 * at for at, byte in enumerate(data[:length])), data[length:]


def field(number: int, value: str | bytes) -> bytes:
    """A message is its fields joined. An entry of a map is a message with the key as 1 and the value as 2."""
    data = value.encode() if isinstance(value, str) else value
    return _varint(number << 3 | LENGTH_DELIMITED) + _varint(len(data)) + data


def fields(message: bytes) -> dict[int, list[bytes]]:
    """The text and messages in a message, by field number."""
    found: dict[int, list[bytes]] = defaultdict(list)
    while message:
        tag, message = _take_varint(message)
        number, message = _take_varint(message)
        if tag & 7 == LENGTH_DELIMITED:
            found[tag >> 3].append(message[:number])
            message = message[number:]
        elif tag & 7 != VARINT:
            raise ValueError(f"field {tag >> 3} has the wire type {tag & 7}")
    return found


class _Bytes(CodecBase):
    __content_subtype__ = "proto"

    def encode(self, message: bytes, message_type: Any) -> bytes:
        return message

    def decode(self, data: bytes, message_type: Any) -> bytes:
        return data


class _Service:
    def __init__(self, methods: dict[str, Method]) -> None:
        self._methods = methods

    def __mapping__(self) -> dict[str, Handler]:
        # On the wire, a single reply is a stream of one.
        return {path: Handler(each, Cardinality.UNARY_STREAM, bytes, bytes) for path, each in self._methods.items()}


def unary(answer: Callable[[bytes], bytes]) -> Method:
    async def method(call: Call) -> None:
        await call.send_message(answer(await call.recv_message() or b""))

    return method


async def serve(socket: Path, methods: dict[str, Method]) -> None:
    server = Server([_Service(methods)], codec=_Bytes())
    await server.start(path=str(socket))
    await server.wait_closed()
