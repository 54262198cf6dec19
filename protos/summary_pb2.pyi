from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable
from typing import ClassVar as _ClassVar, Optional as _Optional

DESCRIPTOR: _descriptor.FileDescriptor

class Summary(_message.Message):
    __slots__ = ("sequence", "snapshot", "stored", "removed", "prices_s", "token_s", "workers", "block_sizes", "adapters", "context_tokens", "queued", "in_flight", "cache_fill")
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    STORED_FIELD_NUMBER: _ClassVar[int]
    REMOVED_FIELD_NUMBER: _ClassVar[int]
    PRICES_S_FIELD_NUMBER: _ClassVar[int]
    TOKEN_S_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    BLOCK_SIZES_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    QUEUED_FIELD_NUMBER: _ClassVar[int]
    IN_FLIGHT_FIELD_NUMBER: _ClassVar[int]
    CACHE_FILL_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    snapshot: bool
    stored: _containers.RepeatedScalarFieldContainer[int]
    removed: _containers.RepeatedScalarFieldContainer[int]
    prices_s: _containers.RepeatedScalarFieldContainer[float]
    token_s: float
    workers: int
    block_sizes: _containers.RepeatedScalarFieldContainer[int]
    adapters: _containers.RepeatedScalarFieldContainer[str]
    context_tokens: int
    queued: int
    in_flight: int
    cache_fill: float
    def __init__(self, sequence: _Optional[int] = ..., snapshot: _Optional[bool] = ..., stored: _Optional[_Iterable[int]] = ..., removed: _Optional[_Iterable[int]] = ..., prices_s: _Optional[_Iterable[float]] = ..., token_s: _Optional[float] = ..., workers: _Optional[int] = ..., block_sizes: _Optional[_Iterable[int]] = ..., adapters: _Optional[_Iterable[str]] = ..., context_tokens: _Optional[int] = ..., queued: _Optional[int] = ..., in_flight: _Optional[int] = ..., cache_fill: _Optional[float] = ...) -> None: ...
