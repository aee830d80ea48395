"""A request that the server turns down, and how OpenAI's API words that."""

from dataclasses import dataclass

ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}


@dataclass
class Refusal(Exception):
    status: int
    message: str
    code: str | None = None

    def body(self) -> dict[str, dict[str, str | None]]:
        error_type = ERROR_TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": self.message, "type": error_type, "param": None, "code": self.code}}
