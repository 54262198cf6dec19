"""Stored responses. Each holds its own turn and points to the one before."""

import asyncio
from dataclasses import dataclass
from typing import Generic, TypeVar

from msgspec import Raw, Struct
from msgspec.json import Decoder, encode

from warmroute.router.dialects.engine_request import decode
from warmroute.router.dialects.responses.items import Input, Item, Object, as_items
from warmroute.router.errors import ApiError
from warmroute.router.store import Store, StoredResponse

# Each costs a query.
MAX_REFERENCED_RESPONSES = 1000
# The context does not bound a chain, since media and unknown fields take few tokens or none.
MAX_HISTORY_BYTES = 64 << 20

_Given = TypeVar("_Given")
_Item = TypeVar("_Item")


class _Turn(Struct, Generic[_Given, _Item], gc=False):
    input: _Given
    output: list[_Item]


# A stored turn, read for the engine, for a listing, and to copy items out of it.
_TYPED = Decoder(list[_Turn[Input, Item]])
_PLAIN = Decoder(_Turn[str | list[Object] | None, Object])
_UNPARSED = Decoder(_Turn[Raw, Raw])
_RAW_ITEMS = Decoder(list[Raw])
_ITEM = Decoder(Item)


@dataclass(slots=True)
class History:
    """One tenant's."""

    store: Store
    tenant: str

    async def add(
        self, previous_id: str | None, given: Raw, id: str, output: bytes, body: bytes
    ) -> None:
        turn = encode({"input": given, "output": Raw(output)})
        await self.store.add_response(self.tenant, id, previous_id, turn, body)

    async def body(self, id: str) -> bytes:
        if stored := await self.store.response(self.tenant, id):
            return stored.body
        raise _missing(id)

    async def delete(self, id: str) -> None:
        if not await self.store.delete_response(self.tenant, id):
            raise _missing(id)

    async def turns(self, previous_id: str) -> bytes:
        """Everything said up to the end of that response, for `said_in`."""
        turns = await self.store.conversation(self.tenant, previous_id)
        if turns is None:
            raise ApiError(
                400,
                f"The previous response `{previous_id}` was not found. It, or one before it, was "
                "not stored, has been deleted or has expired.",
                code="previous_response_not_found",
                field="previous_response_id",
            )
        if sum(len(turn.content) for turn in turns) > MAX_HISTORY_BYTES:
            message = f"The conversation is larger than the limit of {MAX_HISTORY_BYTES:,} bytes."
            raise ApiError(400, message, code="context_length_exceeded")
        return encode([Raw(turn.content) for turn in turns])

    async def resolved(self, given: Raw, items: list[Item]) -> Raw:
        """The input `given`, with the output items that it refers to in place of the references."""
        wanted = {at: item.id or "" for at, item in enumerate(items) if item.is_reference}
        # An output item's id is its kind, its response's token and its index.
        tokens = {id.partition("_")[2].partition("_")[0] for id in wanted.values()}
        if len(tokens) > MAX_REFERENCED_RESPONSES:
            message = f"`input` refers to items of over {MAX_REFERENCED_RESPONSES:,} responses."
            raise ApiError(400, message, field="input")
        found: dict[str | None, Raw] = {}
        for token in tokens:
            if stored := await self.store.response(self.tenant, f"resp_{token}"):
                output = _UNPARSED.decode(stored.content).output
                found |= {_ITEM.decode(item).id: item.copy() for item in output}
        raw_items = _RAW_ITEMS.decode(given)
        for at, id in wanted.items():
            if id not in found:
                message = f"No stored response has the item `{id}`, or `input` refers to it twice."
                raise ApiError(404, message, field="input")
            raw_items[at] = found.pop(id)
        return Raw(encode(raw_items))

    async def listed(self, id: str) -> list[Object]:
        """The items that a response was given, those of the turns before it too."""
        turns = await self.store.conversation(self.tenant, id)
        if turns is None:
            raise _missing(id, ", or one before it,")
        return await asyncio.to_thread(_listed, turns)


def said_in(turns: bytes) -> list[Item]:
    items: list[Item] = []
    for turn in decode(_TYPED, turns, "previous_response_id"):
        items += as_items(turn.input)
        items += turn.output
    return items


def _listed(turns: list[StoredResponse]) -> list[Object]:
    listed: list[Object] = []
    for stored in turns:
        turn, token = decode(_PLAIN, stored.content, "input"), stored.id.partition("_")[2]
        given = turn.input or []
        items = [{"role": "user", "content": given}] if isinstance(given, str) else given
        listed += [_in_full(item, f"item_{token}_{at}") for at, item in enumerate(items)]
        if stored is not turns[-1]:
            listed += turn.output
    return listed


def _in_full(item: Object, id: str) -> Object:
    """An input item, with what a client may leave out."""
    filled = {"type": "message", "id": id, "status": "completed"}
    item = item | {key: value for key, value in filled.items() if not item.get(key)}
    if item["type"] == "message" and isinstance(text := item["content"], str):
        part: Object = {"type": "input_text", "text": text}
        if item["role"] == "assistant":
            part |= {"type": "output_text", "annotations": []}
        item["content"] = [part]
    return item


def _missing(id: str, others: str = "") -> ApiError:
    return ApiError(404, f"The response `{id}`{others} was not found.", code="not_found")
