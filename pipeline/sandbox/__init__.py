"""The sandbox's data: mounts, system-call filters, profiles, variables and proxy requests."""
