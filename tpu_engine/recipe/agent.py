"""The methods that sample share these keys, which give the model tools and an environment."""

from pydantic import PositiveFloat, PositiveInt

from tpu_engine.recipe.section import Section
from tpu_engine.recipe.user_code import Function


class AgentKeys(Section):
    tools: list[Function] = []
    """Functions that the model [may call](agents.md), each as `FILE.py:FUNCTION`. They run with the job's rights."""
    environment: Function | None = None
    """`FILE.py:CLASS`, of which each episode has [an instance](agents.md#environments)."""
    max_turns: PositiveInt | None = None
    """The most turns of the model in an episode. The last turn's calls are not run. Absent, only
    `data.max_completion_length` limits them."""
    tool_timeout: PositiveFloat = 60.0
    """Seconds after which a call is given up, and the model gets an error."""

    @property
    def agent_code(self) -> list[str]:
        """List the FILE.py:NAME of each tool and of the environment. With none, an episode is one answer."""
        return [*self.tools, *filter(None, [self.environment])]

    @property
    def has_idle_limits(self) -> bool:
        """Tell whether a limit on turns or calls is set, though there is nothing to call."""
        is_limited = self.max_turns is not None or self.tool_timeout != AgentKeys().tool_timeout
        return is_limited and not self.agent_code
