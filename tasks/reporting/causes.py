"""A failure whose cause is known is told in one sentence. Only the others deserve a traceback."""

from tpu_engine.errors import HostFailure, PodtuneError, printable


def known_cause(error: BaseException | None) -> str | None:
    """Word the cause of an error, or return None if it is not known.

    Network errors are matched by name, since the Hub's client and Prefect's may use different versions of httpx.
    """
    if error is None:
        return None
    if isinstance(error, PodtuneError | HostFailure):
        return printable(error)
    kind = type(error).__name__
    response = getattr(error, "response", None)
    if kind == "PrefectHTTPStatusError" and response is not None and response.is_server_error:
        answer = f"{response.status_code} {response.reason_phrase}"
        return f"the Prefect server at {response.url.host} answers {answer}. Try again once it is well"
    if kind in ("ConnectError", "ConnectTimeout") and hasattr(error, "request"):
        hint = "Check the network; HF_HUB_OFFLINE=1 uses the models that are already downloaded"
        return f"cannot reach {error.request.url.host}: {error}. {hint}"
    if isinstance(error, RuntimeError) and str(error).startswith("Failed to reach API"):  # Prefect says this at first.
        return f"{error} (PREFECT_API_URL): {error.__cause__}".partition("\n")[0]
    return None
