FROM python:3.11-slim-bookworm
RUN apt-get update && apt-get install --yes --no-install-recommends tmux && rm -r /var/lib/apt/lists
