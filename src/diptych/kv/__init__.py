"""Keys and values: a pool of pages, leases on them, and a cache of prefixes."""
