"""The tools that a model can call: those of tools.py, on the host or in a sandbox, and those of MCP servers."""
