"""Logs of interleaved conversations, with causes of a miss planted in them."""

import io
import json
import uuid
from copy import deepcopy
from dataclasses import dataclass
from datetime import UTC, datetime
from random import Random

from warmroute.router.explain.report import Options, explain

START_S = 1_790_000_000
MODELS = {
    "chat": "gpt-5.6-sol",
    "responses": "gpt-5.6-sol",
    "anthropic": "claude-sonnet-5-5",
    "gemini": "gemini-2.5-flash",
}
MARKER = {"cache_control": {"type": "ephemeral"}}
_WORDS = """the a of to and in for with on by from order refund parcel customer account price answer
    question table report file test change error value check send keep write read open close first
    last small large early late green quiet river garden window market letter number system should
    must never always when after before under over between because while team plan step rule"""


def prose(random, sentences):
    words = _WORDS.split()
    made = (" ".join(random.choices(words, k=random.randint(7, 14))) for _ in range(sentences))
    return " ".join(f"{sentence.capitalize()}." for sentence in made)


@dataclass
class Call:
    """One request, in no dialect. A plant changes it."""

    conversation: int
    turn: int
    time_s: float
    model: str
    tools: list
    # Blocks of text.
    system: list
    # The user's and the assistant's, by turns.
    messages: list
    random: Random
    # For Anthropic: the system blocks that have a marker, and whether the last message has.
    marked: tuple = (-1,)
    marks_last: bool = True

    @property
    def now(self):
        return datetime.fromtimestamp(self.time_s, UTC)

    def new_uuid(self):
        return uuid.UUID(int=self.random.getrandbits(128), version=4)

    @property
    def own(self):
        """Gives the same on every turn of the conversation."""
        return Random(self.conversation)


def calls(model, *, seed=0, conversations=8, turns=5, sentences=160, tools=4, gap_s=7):
    random = Random(seed)
    system = "\n\n".join(prose(random, 8) for _ in range(max(1, sentences // 8)))
    declared = [
        {
            "name": f"tool_{name}",
            "description": prose(random, 3),
            "parameters": {
                "type": "object",
                "properties": {key: {"type": "string", "description": key} for key in "abc"},
                "required": ["a"],
            },
        }
        for name in "abcdefgh"[:tools]
    ]
    order = [each for each in range(conversations) for _ in range(turns)]
    random.shuffle(order)
    histories = [[] for _ in range(conversations)]
    for count, each in enumerate(order):
        history = histories[each]
        history.append(prose(random, random.randint(1, 6)))
        shape = deepcopy(declared), [system], [*history]
        yield Call(each, len(history) // 2, START_S + count * gap_s, model, *shape, Random(count))
        history.append(prose(random, random.randint(6, 14)))


def as_body(call, dialect):
    roles = ["user", "model" if dialect == "gemini" else "assistant"]
    said = [{"role": roles[at % 2], "content": text} for at, text in enumerate(call.messages)]
    system = "\n".join(call.system)
    if dialect == "chat":
        tools = [{"type": "function", "function": tool} for tool in call.tools]
        body = {"messages": [{"role": "system", "content": system}, *said], "tools": tools}
    elif dialect == "responses":
        tools = [{"type": "function", **tool} for tool in call.tools]
        body = {"instructions": system, "input": said, "tools": tools}
    elif dialect == "gemini":
        body = {
            "systemInstruction": {"parts": [{"text": system}]},
            "contents": [{"role": m["role"], "parts": [{"text": m["content"]}]} for m in said],
            "tools": [{"functionDeclarations": call.tools}] if call.tools else [],
        }
    else:
        blocks = [{"type": "text", "text": text} for text in call.system]
        for at in call.marked:
            blocks[at] |= MARKER
        if call.marks_last:
            said[-1]["content"] = [{"type": "text", "text": said[-1]["content"], **MARKER}]
        tools = [
            {"input_schema" if key == "parameters" else key: value for key, value in tool.items()}
            for tool in call.tools
        ]
        body = {"system": blocks, "messages": said, "tools": tools, "max_tokens": 1}
    return {"model": call.model} | {key: value for key, value in body.items() if value}


def log(dialect="chat", *plants, model=None, **shape):
    rows = []
    for call in calls(model or MODELS[dialect], **shape):
        for plant in plants:
            plant(call)
        rows.append({"timestamp": call.time_s, "body": as_body(call, dialect)})
    return rows


def as_lines(rows):
    return "".join(f"{json.dumps(row)}\n" for row in rows)


def explained(content, **options):
    content = as_lines(content) if isinstance(content, list) else content
    data = content.encode() if isinstance(content, str) else content
    return explain([("log", io.BytesIO(data))], Options(**options))


def in_system(text, at=0.0):
    """Plants `text(call)` in the system prompt, `at` a part of the way in."""

    def plant(call):
        whole = call.system[0]
        cut = len(whole) if at == 1 else whole.rfind("\n", 0, int(at * len(whole))) + 1
        call.system[0] = whole[:cut] + text(call) + whole[cut:]

    return plant


def at_the_end(text):
    def plant(call):
        call.messages[-1] += f"\n{text(call)}"

    return plant


def shuffled_tools(call):
    call.random.shuffle(call.tools)


def shuffled_keys(call):
    for tool in call.tools:
        items = list(tool["parameters"]["properties"].items())
        call.random.shuffle(items)
        tool["parameters"]["properties"] = dict(items)


def window(call):
    del call.messages[:-5]


def shortened_replies(call):
    for at in range(1, len(call.messages) - 4, 2):
        call.messages[at] = call.messages[at][:40] + " [cut]"


def retrieved(call):
    pool = [prose(Random(number), 4) for number in range(12)]
    found = call.random.sample(pool, 3)
    sources = "".join(f'<source id="{n}">{text}</source>\n' for n, text in enumerate(found, 1))
    return f"\n<context>\n{sources}</context>\n"


def remembered(call):
    own = call.own
    return "\n\n## Working memory\n" + "".join(f"- {prose(own, 1)}\n" for _ in range(call.turn + 1))
