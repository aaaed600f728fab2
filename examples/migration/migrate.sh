#!/bin/sh
# Replaces the deprecated datetime.utcnow() in each repository that a table names, and commits
# the result on a branch. No checkout's files change. Run it again to go on after an interrupt.
# Usage: migrate.sh repos.csv
set -eu

triode batch "$1" --out utcnow \
    --template 'In {id}, replace datetime.utcnow() with datetime.now(UTC), and mend the imports.' \
    --check 'if git grep -n utcnow -- "*.py"; then exit 1; fi; python3 -m compileall -q .'
triode report utcnow
# Add --pr to push the branches and open pull requests.
triode apply utcnow --branch utcnow --message 'Replace the deprecated datetime.utcnow()'
