"""`podtune serve`. `api`, `chat_page` and `guard` need the `serve` extra."""
