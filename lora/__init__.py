"""The adapter file: serialization, key conversion, the cache key and the store."""
