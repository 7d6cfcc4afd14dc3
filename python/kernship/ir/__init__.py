"""Plain data that the layers pass to each other: trace events, launches and ops."""
