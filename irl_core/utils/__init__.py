"""Domain-independent utilities: arrays, hashing, JIT compilation, concurrency and file I/O."""
