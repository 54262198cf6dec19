"""Text for a workload's blocks, fair to routers that match text and to those that match tokens.

Each word is one token in common vocabularies, so a block of N words is N tokens. A block's words
come from its id, so equal prefixes are equal both as text and as tokens.
"""

import hashlib
import secrets
from collections.abc import Sequence

from warmroute.benchmarks.workload import Request, Workload

_VOCABULARY = """
    the of and to in is that for it as was with be by on not he this are or his from at which but
    have an had they you were their one all we can her has there been if more when will would who
    so no time year people way day man thing woman life child world school state family student
    group country problem hand part place case week company system program question work number
    night point home water room mother area money story fact month lot right study book eye job
    word business side kind head house service friend father power hour game line end member law
    car city name team minute idea body back parent face level office door health person art war
    history party result change morning reason research girl moment air teacher force education
    good new first last long great little own other old big high small large next early young few
    public bad same able say get make go know take see come think look want give use find tell ask
    seem feel try leave call keep let begin help talk turn start show hear play run move like live
    believe hold bring write sit stand lose pay meet include set learn lead watch follow stop speak
    read allow add spend grow open walk win offer love buy wait serve send build stay fall cut
    reach red blue green black white river tree stone field road light sound paper table window
    garden market music food fire land sea sun
"""
WORDS = tuple(f" {word}" for word in _VOCABULARY.split())


class PromptWriter:
    """Each writer has its own salt, so that one run finds nothing of another in a cache."""

    def __init__(self, workload: Workload) -> None:
        self._block_tokens = workload.block_tokens
        self._salt = secrets.token_bytes(16)
        first_sessions: dict[int, str | None] = {}
        # The blocks that several sessions send.
        self._shared = {
            block
            for request in workload.requests
            for block in request.blocks
            if first_sessions.setdefault(block, request.session) != request.session
        }

    def turns(self, request: Request) -> Sequence[str]:
        """The prompt as a user's opening, a one-word answer, and the user's next message.

        Routers hash the opening to tell conversations apart. Prompts with an equal prefix are cut
        at the same place, so a chat template leaves the prefix equal.
        """
        choices = b"".join(
            hashlib.shake_128(self._salt + block.to_bytes(8)).digest(self._block_tokens)
            for block in request.blocks
        )
        words = [WORDS[byte] for byte in choices[: request.prompt_tokens]]
        cut = self._opening_blocks(request) * self._block_tokens
        if len(words) < cut + 2:
            return ["".join(words)]
        return ["".join(words[:cut]), words[cut], "".join(words[cut + 1 :])]

    def _opening_blocks(self, request: Request) -> int:
        if request.session is None:
            # The first block is often a system prompt.
            return 2
        return 1 + sum(block in self._shared for block in request.blocks)
