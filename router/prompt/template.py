"""A chat template, applied as vLLM applies it."""

import time
from collections.abc import Iterator
from typing import Any

import jinja2
import msgspec

from warmroute.router.prompt.content_format import takes_parts
from warmroute.router.prompt.messages import Conversation, Message, developer_as_system
from warmroute.router.prompt.prompt import NotLocal, PromptError
from warmroute.router.prompt.request import ChatOptions
from warmroute.router.prompt.sandbox import SANDBOX

# Some templates take time by the square of the number of messages.
MAX_RENDER_S = 5.0
_FEW_MESSAGES = 512
# What transformers puts after a message to be continued. The space shows whether it was trimmed.
_CONTINUE_MARK = "CONTINUE_FINAL_MESSAGE_TAG "
# In `chat_template_kwargs` these are not variables: they steer transformers, or vLLM refuses them.
_CONTROLS = frozenset(
    {"chat_template", "conversation", "conversations", "messages", "max_length", "padding"}
    | {"return_assistant_tokens_mask", "return_dict", "return_tensors", "sanitize_control_tokens"}
    | {"tokenize", "tokenizer_kwargs", "truncation"}
)


class ChatSettings(msgspec.Struct, frozen=True):
    """The options of `vllm serve` that change a chat's text, under vLLM's names."""

    chat_template: str | None = None
    chat_template_content_format: str = "auto"
    default_chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort_map: dict[str, str] | None = None
    exclude_tools_when_tool_choice_none: bool = False


class Template:
    def __init__(self, source: str, named_tokens: dict[str, str], settings: ChatSettings) -> None:
        try:
            self._template = SANDBOX.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise ValueError(f"chat template, line {error.lineno}: {error.message}") from None
        self._defaults: dict[str, Any] = {**SANDBOX.globals, "tools": None, "documents": None}
        self._defaults |= named_tokens | (settings.default_chat_template_kwargs or {})
        self._settings = settings
        self._knows_developer = any(f"{quote}developer{quote}" in source for quote in "'\"")
        form = settings.chat_template_content_format
        self.takes_parts = (
            takes_parts(SANDBOX.parse(source)) if form == "auto" else form != "string"
        )

    def render(self, conversation: Conversation, options: ChatOptions) -> bytes:
        """In UTF-8."""
        if conversation.unusual or options.chat_template is not None:
            raise NotLocal("only vLLM can render this kind of chat request")
        variables = self._variables(options)
        messages = conversation.messages
        if conversation.has_developer and not self._knows_developer:
            messages = developer_as_system(messages)
        if not options.continue_final_message:
            return self._render(messages, variables)
        if options.add_generation_prompt:
            raise NotLocal("`continue_final_message` needs `add_generation_prompt` to be false")
        return self._render_open_ended(messages, variables)

    def _variables(self, options: ChatOptions) -> dict[str, Any]:
        asked = dict(options.chat_template_kwargs or {})
        if controls := _CONTROLS.intersection(asked):
            raise NotLocal(f"`chat_template_kwargs` cannot set {', '.join(sorted(controls))}")
        asked["add_generation_prompt"] = options.add_generation_prompt
        if options.documents is not None:
            asked["documents"] = options.documents
        if (effort := options.reasoning_effort) is not None:
            effort = (self._settings.reasoning_effort_map or {}).get(effort, effort)
            asked["reasoning_effort"] = effort
            asked.setdefault("enable_thinking", effort != "none")
        variables = self._defaults.copy()
        hidden = (
            options.tool_choice == "none" and self._settings.exclude_tools_when_tool_choice_none
        )
        if options.tools and not hidden:
            variables["tools"] = options.tools
        for name, value in asked.items():
            if value not in (None, "auto"):
                variables[name] = value
        variables.pop("continue_final_message", None)
        return variables

    def _render(self, messages: list[Message], variables: dict[str, Any]) -> bytes:
        variables["messages"] = messages
        try:
            context = self._template.new_context(variables, shared=True)
            pieces = self._template.root_render_func(context)
            if len(messages) > _FEW_MESSAGES:
                pieces = _until_deadline(pieces)
            # Piece by piece, since most are ASCII, which is only copied. Joined as text, they would
            # all be as wide as the widest character among them.
            return b"".join(map(str.encode, pieces))
        except UnicodeEncodeError:
            raise PromptError("the prompt holds half of a UTF-16 surrogate pair") from None
        except Exception as error:  # A template is a program, and can fail as any program can.
            raise NotLocal(f"the chat template refused the request: {error}") from None

    def _render_open_ended(self, messages: list[Message], variables: dict[str, Any]) -> bytes:
        content = messages[-1]["content"]
        if isinstance(content, str):
            said, content = content, content + _CONTINUE_MARK
        elif content:
            said = content[-1]["text"]
            content = [*content[:-1], content[-1] | {"text": said + _CONTINUE_MARK}]
        else:
            raise NotLocal("the final message has no text to continue")
        text = self._render(
            [*messages[:-1], messages[-1] | {"content": content}], variables
        ).decode()
        before, mark, after = text.rpartition(_CONTINUE_MARK.strip())
        if not mark or said.strip() not in text:
            raise NotLocal("the chat template leaves out the message that is to be continued")
        return (before if after.startswith(" ") else before.rstrip()).encode()


def _until_deadline(pieces: Iterator[str]) -> Iterator[str]:
    deadline_s = time.monotonic() + MAX_RENDER_S
    for piece in pieces:
        if time.monotonic() > deadline_s:
            raise TimeoutError(f"it ran for more than {MAX_RENDER_S:g} s")
        yield piece
