"""A quick built-in engine for tests."""

from functools import cache

from warmroute.router.prompt import Tokenizer
from warmroute.workers.engine.profile import Profile
from warmroute.workers.engine.server import BuiltinSettings, run_builtin

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUICK = Profile(step_s=1e-3, decode_context_s=0, prefill_token_s=2e-6, attention_s=0)


@cache
def tokenizer(chat_template=None):
    return Tokenizer.load(MODEL, chat_template)


def sim_engine(*, chat_template=None, profile=QUICK, **settings):
    """An async context manager that yields the URL of a `sim` engine."""
    return run_builtin(
        BuiltinSettings("sim", MODEL, profile=profile, **settings), tokenizer(chat_template)
    )
