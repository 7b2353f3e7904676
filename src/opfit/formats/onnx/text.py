"""Names that are not UTF-8, which protobuf would hand out as bytes in the place of strings."""

from __future__ import annotations

from functools import cache

import onnx
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError, Message


def parse_model(serialized: bytes) -> onnx.ModelProto:
    """The model, with any stray byte in a name spelled as an escape."""
    try:
        _strict_model().FromString(serialized)
    except DecodeError:
        model = onnx.ModelProto.FromString(serialized)
        _decode_strings(model)
        return model
    return onnx.ModelProto.FromString(serialized)


@cache
def _strict_model() -> type[Message]:
    """ONNX's schema as proto3, whose parser checks strings far faster than a walk could."""
    file = descriptor_pb2.FileDescriptorProto.FromString(
        onnx.ModelProto.DESCRIPTOR.file.serialized_pb
    )
    file.syntax = "proto3"
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("onnx.ModelProto"))


def _decode_strings(root: Message) -> None:
    messages = [root]
    for message in messages:
        for field, held in message.ListFields():
            if field.type == field.TYPE_MESSAGE:
                messages += [held] if isinstance(held, Message) else held
            elif field.type == field.TYPE_STRING and isinstance(held, str | bytes):
                setattr(message, field.name, _text(held))
            elif field.type == field.TYPE_STRING:
                held[:] = [_text(item) for item in held]


def _text(given: str | bytes) -> str:
    return given.decode(errors="backslashreplace") if isinstance(given, bytes) else given
