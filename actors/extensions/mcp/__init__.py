"""The MCP client.

extension    one session's leases on servers, and their tools
calls        one call of a tool, and the tools for resources and prompts
pool         the leases; a server stops with the last session that uses it
servers      starts and restarts one server
requests     a request's time limit, its questions for the user, and its failures
connection   one connection, on the official SDK, which is imported in a thread
http         streamable HTTP, and signing in with OAuth
"""
