"""Sub-agents: sessions that a turn starts, and that end with it.

manager    a session's entry point; until the first sub-agent, little else is imported
roles      the roles that users define
tools      `spawn_agent` and the other tools
team       the tree of a thread's agents, and the messages between them
agent      one agent, and the relay of its events to the user
archive    the transcripts of agents that are not running
worktree   an agent's own checkout
git        git in the sandbox, for reviews
review     `/review`, which is a read-only sub-agent
"""
