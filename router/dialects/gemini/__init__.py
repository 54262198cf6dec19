"""Google's Gemini API, with its named caches."""

from warmroute.router.dialects.gemini.cache_routes import cache_routes
from warmroute.router.dialects.gemini.caches import NamedCaches
from warmroute.router.dialects.gemini.model_routes import model_routes
from warmroute.router.dialects.gemini.wire import KEY_HEADER, error_body
from warmroute.router.routes import Route

__all__ = ["KEY_HEADER", "NamedCaches", "error_body", "routes"]


def routes(caches: NamedCaches) -> list[Route]:
    return [*model_routes(caches), *cache_routes(caches)]
