"""This package answers `podtune serve` and `podtune generate`.

`api`, `chat_page` and `guard` need the `serve` extra. `page/` has the chat page's own files.
"""
