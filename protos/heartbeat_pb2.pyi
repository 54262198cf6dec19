from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Tier(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    GPU: _ClassVar[Tier]
    CPU: _ClassVar[Tier]
    DISK: _ClassVar[Tier]

class Knowledge(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    EXACT: _ClassVar[Knowledge]
    UNCERTAIN: _ClassVar[Knowledge]
    BLIND: _ClassVar[Knowledge]
GPU: Tier
CPU: Tier
DISK: Tier
EXACT: Knowledge
UNCERTAIN: Knowledge
BLIND: Knowledge

class WatchRequest(_message.Message):
    __slots__ = ("spacing_s",)
    SPACING_S_FIELD_NUMBER: _ClassVar[int]
    spacing_s: float
    def __init__(self, spacing_s: _Optional[float] = ...) -> None: ...

class Heartbeat(_message.Message):
    __slots__ = ("epoch", "sequence", "made_at_s", "snapshot", "worker", "changes", "load", "knowledge", "serving")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    MADE_AT_S_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    CHANGES_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    KNOWLEDGE_FIELD_NUMBER: _ClassVar[int]
    SERVING_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    sequence: int
    made_at_s: float
    snapshot: bool
    worker: WorkerInfo
    changes: _containers.RepeatedCompositeFieldContainer[Change]
    load: Load
    knowledge: Knowledge
    serving: bool
    def __init__(self, epoch: _Optional[int] = ..., sequence: _Optional[int] = ..., made_at_s: _Optional[float] = ..., snapshot: _Optional[bool] = ..., worker: _Optional[_Union[WorkerInfo, _Mapping]] = ..., changes: _Optional[_Iterable[_Union[Change, _Mapping]]] = ..., load: _Optional[_Union[Load, _Mapping]] = ..., knowledge: _Optional[_Union[Knowledge, str]] = ..., serving: _Optional[bool] = ...) -> None: ...

class WorkerInfo(_message.Message):
    __slots__ = ("name", "url", "models", "model_source", "adapters", "block_size", "capacity_blocks", "context_tokens", "data_parallel_rank", "copies_kv", "api_key")
    NAME_FIELD_NUMBER: _ClassVar[int]
    URL_FIELD_NUMBER: _ClassVar[int]
    MODELS_FIELD_NUMBER: _ClassVar[int]
    MODEL_SOURCE_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    BLOCK_SIZE_FIELD_NUMBER: _ClassVar[int]
    CAPACITY_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    DATA_PARALLEL_RANK_FIELD_NUMBER: _ClassVar[int]
    COPIES_KV_FIELD_NUMBER: _ClassVar[int]
    API_KEY_FIELD_NUMBER: _ClassVar[int]
    name: str
    url: str
    models: _containers.RepeatedScalarFieldContainer[str]
    model_source: str
    adapters: _containers.RepeatedScalarFieldContainer[str]
    block_size: int
    capacity_blocks: int
    context_tokens: int
    data_parallel_rank: int
    copies_kv: bool
    api_key: str
    def __init__(self, name: _Optional[str] = ..., url: _Optional[str] = ..., models: _Optional[_Iterable[str]] = ..., model_source: _Optional[str] = ..., adapters: _Optional[_Iterable[str]] = ..., block_size: _Optional[int] = ..., capacity_blocks: _Optional[int] = ..., context_tokens: _Optional[int] = ..., data_parallel_rank: _Optional[int] = ..., copies_kv: _Optional[bool] = ..., api_key: _Optional[str] = ...) -> None: ...

class Change(_message.Message):
    __slots__ = ("tier", "stored", "removed")
    TIER_FIELD_NUMBER: _ClassVar[int]
    STORED_FIELD_NUMBER: _ClassVar[int]
    REMOVED_FIELD_NUMBER: _ClassVar[int]
    tier: Tier
    stored: _containers.RepeatedScalarFieldContainer[int]
    removed: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, tier: _Optional[_Union[Tier, str]] = ..., stored: _Optional[_Iterable[int]] = ..., removed: _Optional[_Iterable[int]] = ...) -> None: ...

class Load(_message.Message):
    __slots__ = ("running", "waiting", "kv_usage", "read_at_s")
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    KV_USAGE_FIELD_NUMBER: _ClassVar[int]
    READ_AT_S_FIELD_NUMBER: _ClassVar[int]
    running: int
    waiting: int
    kv_usage: float
    read_at_s: float
    def __init__(self, running: _Optional[int] = ..., waiting: _Optional[int] = ..., kv_usage: _Optional[float] = ..., read_at_s: _Optional[float] = ...) -> None: ...
