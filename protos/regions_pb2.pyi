from warmroute.protos import heartbeat_pb2 as _heartbeat_pb2
from warmroute.protos import summary_pb2 as _summary_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Empty(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Padding(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

class Beat(_message.Message):
    __slots__ = ("terms",)
    TERMS_FIELD_NUMBER: _ClassVar[int]
    terms: Terms
    def __init__(self, terms: _Optional[_Union[Terms, _Mapping]] = ...) -> None: ...

class Terms(_message.Message):
    __slots__ = ("tenants", "offers")
    class TenantsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: TenantTerms
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[TenantTerms, _Mapping]] = ...) -> None: ...
    TENANTS_FIELD_NUMBER: _ClassVar[int]
    OFFERS_FIELD_NUMBER: _ClassVar[int]
    tenants: _containers.MessageMap[str, TenantTerms]
    offers: _containers.RepeatedCompositeFieldContainer[_heartbeat_pb2.WorkerInfo]
    def __init__(self, tenants: _Optional[_Mapping[str, TenantTerms]] = ..., offers: _Optional[_Iterable[_Union[_heartbeat_pb2.WorkerInfo, _Mapping]]] = ...) -> None: ...

class TenantTerms(_message.Message):
    __slots__ = ("salt_print", "regions")
    SALT_PRINT_FIELD_NUMBER: _ClassVar[int]
    REGIONS_FIELD_NUMBER: _ClassVar[int]
    salt_print: bytes
    regions: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, salt_print: _Optional[bytes] = ..., regions: _Optional[_Iterable[str]] = ...) -> None: ...

class ModelSummaries(_message.Message):
    __slots__ = ("by_model",)
    class ByModelEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _summary_pb2.Summary
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_summary_pb2.Summary, _Mapping]] = ...) -> None: ...
    BY_MODEL_FIELD_NUMBER: _ClassVar[int]
    by_model: _containers.MessageMap[str, _summary_pb2.Summary]
    def __init__(self, by_model: _Optional[_Mapping[str, _summary_pb2.Summary]] = ...) -> None: ...

class Forwarded(_message.Message):
    __slots__ = ("tenant", "terms", "request", "deflated")
    TENANT_FIELD_NUMBER: _ClassVar[int]
    TERMS_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    DEFLATED_FIELD_NUMBER: _ClassVar[int]
    tenant: str
    terms: TenantTerms
    request: bytes
    deflated: bool
    def __init__(self, tenant: _Optional[str] = ..., terms: _Optional[_Union[TenantTerms, _Mapping]] = ..., request: _Optional[bytes] = ..., deflated: _Optional[bool] = ...) -> None: ...

class Piece(_message.Message):
    __slots__ = ("served", "data", "failure")
    SERVED_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    served: bytes
    data: bytes
    failure: Failure
    def __init__(self, served: _Optional[bytes] = ..., data: _Optional[bytes] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("status", "message", "code", "field", "retry_after_s")
    STATUS_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    FIELD_FIELD_NUMBER: _ClassVar[int]
    RETRY_AFTER_S_FIELD_NUMBER: _ClassVar[int]
    status: int
    message: str
    code: str
    field: str
    retry_after_s: float
    def __init__(self, status: _Optional[int] = ..., message: _Optional[str] = ..., code: _Optional[str] = ..., field: _Optional[str] = ..., retry_after_s: _Optional[float] = ...) -> None: ...

class ChangesWanted(_message.Message):
    __slots__ = ("tenants", "after")
    class TenantsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: TenantTerms
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[TenantTerms, _Mapping]] = ...) -> None: ...
    TENANTS_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    tenants: _containers.MessageMap[str, TenantTerms]
    after: int
    def __init__(self, tenants: _Optional[_Mapping[str, TenantTerms]] = ..., after: _Optional[int] = ...) -> None: ...

class ChangeList(_message.Message):
    __slots__ = ("changes", "last", "more")
    CHANGES_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    MORE_FIELD_NUMBER: _ClassVar[int]
    changes: bytes
    last: int
    more: bool
    def __init__(self, changes: _Optional[bytes] = ..., last: _Optional[int] = ..., more: _Optional[bool] = ...) -> None: ...

class RecordsWanted(_message.Message):
    __slots__ = ("tenants", "changes")
    class TenantsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: TenantTerms
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[TenantTerms, _Mapping]] = ...) -> None: ...
    TENANTS_FIELD_NUMBER: _ClassVar[int]
    CHANGES_FIELD_NUMBER: _ClassVar[int]
    tenants: _containers.MessageMap[str, TenantTerms]
    changes: bytes
    def __init__(self, tenants: _Optional[_Mapping[str, TenantTerms]] = ..., changes: _Optional[bytes] = ...) -> None: ...

class Packed(_message.Message):
    __slots__ = ("copies",)
    COPIES_FIELD_NUMBER: _ClassVar[int]
    copies: bytes
    def __init__(self, copies: _Optional[bytes] = ...) -> None: ...
