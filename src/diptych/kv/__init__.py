"""The paged KV cache: a pool of pages, leases on them, and the prefix cache."""
