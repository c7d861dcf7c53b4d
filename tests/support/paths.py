"""Where the checkout keeps what tests read."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
MCP_SERVER = ROOT / "tests/support/mcp_servers.py"
