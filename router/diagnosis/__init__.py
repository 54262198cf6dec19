"""Why a request missed the cache, worked out from digests and hashes alone."""
