"""What a project's `rewards.py` and `tools.py` import. Plugins build on `rnowflow.api`.

This module needs the standard library only, because it also loads in a project's own environment and in sandboxes.
"""

from rnowflow.judge import llm_judge
from rnowflow.sdk import RewardArgs, ToolArgs, Unavailable, get_response, reward, tool, trl_reward

__version__ = "0.1.0"
__all__ = ["RewardArgs", "ToolArgs", "Unavailable", "get_response", "llm_judge", "reward", "tool", "trl_reward"]
