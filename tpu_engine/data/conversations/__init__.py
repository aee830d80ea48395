"""Convert messages, tools and calls, as each provider writes them, into those that chat templates take."""
