"""The app server: requests in, notifications and questions out.

From the bottom up: `threads` runs the sessions, `app_server` holds what clients share,
`connection` is one client, and `methods` answers its requests. `peer`, `listeners` and `serving`
serve clients in other processes. Front ends use `client`, which reaches those through `remote`.
"""
