"""From a request to the tokens that the engine will see, and their digests."""

from warmroute.router.prompt.content import Content
from warmroute.router.prompt.prompt import Prompt, PromptError
from warmroute.router.prompt.reader import PromptReader
from warmroute.router.prompt.tokenizer import Tokenizer

__all__ = ["Content", "Prompt", "PromptError", "PromptReader", "Tokenizer"]
