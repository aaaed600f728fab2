"""`triode app`: a client of the daemon that shows its threads in a browser.

app                 state.py, link.py: one connection to the daemon, and what it has said
├─ open threads     thread.py: a chat each, with the terminal's outbox and slash commands
└─ web server       server.py
   └─ tabs          tab.py: one for each WebSocket
      └─ layout     layout.py: the sidebar, a page, and perhaps a pane beside it

All state is here and all HTML is made here. The scripts in `static/` put changed parts into the
document, report clicks and keep the drafts, so a reload or a lost connection has nothing to lose.
"""
