"""What a GPU would take for each step of a model, and how much it would cache."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Profile:
    """The defaults are roofline estimates for an 8B model on an H100, not measurements."""

    step_s: float = 6.2e-3
    # For each token of context behind each token being decoded.
    decode_context_s: float = 50e-9
    prefill_token_s: float = 32e-6
    # For each token of context behind each token being prefilled.
    attention_s: float = 1.05e-9
    cache_tokens: int = 430_000
    context_tokens: int = 262_144
    batch_tokens: int = 8192
    batch_sequences: int = 1024

    def chunk_s(self, start: int, end: int) -> float:
        """What computing positions `start` to `end` of a prompt adds to a step."""
        return (end - start) * (self.prefill_token_s + self.attention_s * (start + end) / 2)

    def prefill_s(self, cached_tokens: int, prompt_tokens: int) -> float:
        """Time to first token on an idle engine."""
        steps = -((cached_tokens - prompt_tokens) // self.batch_tokens)
        return steps * self.step_s + self.chunk_s(cached_tokens, prompt_tokens)


DEFAULT_PROFILE = "8b-h100"
PROFILES = {DEFAULT_PROFILE: Profile()}
