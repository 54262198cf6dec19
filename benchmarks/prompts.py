"""Text for a workload's blocks, fair to routers that match text and to those that match tokens.

Each word is one token in common vocabularies, so a block of N words is N tokens. A block's words
come from its id, so equal prefixes are equal both as text and as tokens.
"""

import hashlib
import secrets

from warmroute.benchmarks.workload import Request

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

    def __init__(self, block_tokens: int) -> None:
        self._block_tokens = block_tokens
        self._salt = secrets.token_bytes(16)

    def text(self, request: Request) -> str:
        choices = b"".join(
            hashlib.shake_128(self._salt + block.to_bytes(8)).digest(self._block_tokens)
            for block in request.blocks
        )
        return "".join([WORDS[byte] for byte in choices[: request.prompt_tokens]])
