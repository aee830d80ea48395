def digits(completions: list, **_: object) -> list[float]:
    """It differs within a group even for a model that gets every sum wrong, so the gradient is not zero."""
    texts = [each if isinstance(each, str) else each[0]["content"] for each in completions]
    return [sum(map(str.isdigit, text)) / 10 for text in texts]
