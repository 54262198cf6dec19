"""A model's tokenizer and chat templates, with no memory of earlier requests."""

from collections.abc import Mapping, Sequence
from typing import Any

from warmroute.router.prompt import request
from warmroute.router.prompt.encoder import Encoder
from warmroute.router.prompt.messages import Conversation
from warmroute.router.prompt.model_files import ModelFiles, Spec
from warmroute.router.prompt.prompt import NotLocal
from warmroute.router.prompt.request import ChatOptions, CompletionOptions
from warmroute.router.prompt.template import ChatSettings, Template
from warmroute.router.prompt.tools import parse_tools


class Tokenizer:
    def __init__(self, files: ModelFiles, spec: Spec, settings: ChatSettings) -> None:
        self.encoder = Encoder(spec)
        sources = files.templates
        if (given := settings.chat_template) is not None:
            sources = {"default": sources.get(given, given)}
        self._templates = {
            name: Template(sources[name], files.named_tokens, settings)
            for name in sources.keys() & {"default", "tool_use"}
        }
        self.vocabulary_size = self.encoder.vocabulary_size
        self.eos_text = files.named_tokens.get("eos_token", "")
        eos = self.encoder.token_id(self.eos_text)
        self.eos_tokens = frozenset(files.stop_tokens + ([] if eos is None else [eos]))

    @classmethod
    def load(cls, model_source: str, chat_template: str | None = None) -> "Tokenizer":
        """From a hub name or a folder. `chat_template` is a template's text."""
        files = ModelFiles.load(model_source)
        return cls(files, files.specs[0], ChatSettings(chat_template))

    def template(self, options: ChatOptions) -> Template | None:
        name = "tool_use" if options.tools and "tool_use" in self._templates else "default"
        return self._templates.get(name)

    def chat_text(self, body: Mapping[str, Any]) -> tuple[str, ChatOptions]:
        fields = request.as_fields(body)
        options = request.options(ChatOptions, fields)
        options.tools = parse_tools(fields)
        if (template := self.template(options)) is None:
            raise NotLocal("the model has no chat template")
        data = request.required(fields, "messages")
        conversation = Conversation.parse(data, template.takes_parts, seed=0)
        if conversation.media_count:
            raise NotLocal("only text content is supported")
        return template.render(conversation, options).decode(), options

    def chat_tokens(self, body: Mapping[str, Any], context_tokens: int | None = None) -> list[int]:
        """The tokens that vLLM gives a chat request. Raises ValueError, naming the cause."""
        text, options = self.chat_text(body)
        return self.prompt_tokens(text, options, context_tokens)

    def text_tokens(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self.prompt_tokens(text, CompletionOptions(add_special_tokens=add_special_tokens))

    def prompt_tokens(
        self, text: str, options: ChatOptions | CompletionOptions, context_tokens: int | None = None
    ) -> list[int]:
        """`text`, with the special tokens and the truncation that `options` ask for."""
        special = options.add_special_tokens
        opening, closing = (self.encoder.opening, self.encoder.closing) if special else ([], [])
        limit = truncation_limit(options, context_tokens)
        if limit is not None and context_tokens:
            # No token of the result can come from further in than this.
            reach_chars = context_tokens * self.encoder.longest_token_chars
            text = text[:reach_chars] if options.truncation_side == "right" else text[-reach_chars:]
        tokens = self.encoder.encode([text])[0]
        if limit is None:
            return [*opening, *tokens, *closing]
        if limit <= len(opening) + len(closing):
            raise NotLocal("`truncate_prompt_tokens` leaves no room for the prompt")
        kept = truncate(tokens, limit - len(opening) - len(closing), options)
        return [*opening, *kept, *closing]

    def decode(self, tokens: Sequence[int]) -> str:
        """The tokens' text, without special tokens."""
        return self.encoder.decode(tokens)


def truncation_limit(
    options: ChatOptions | CompletionOptions, context_tokens: int | None
) -> int | None:
    if options.truncate_prompt_tokens != -1:
        return options.truncate_prompt_tokens
    if not context_tokens:
        return None
    return context_tokens if options.max_tokens == 0 else context_tokens - 1


def truncate(tokens: Sequence[int], limit: int | None, options: request.Options) -> Sequence[int]:
    if limit is None or limit >= len(tokens):
        return tokens
    return tokens[:limit] if options.truncation_side == "right" else tokens[len(tokens) - limit :]
