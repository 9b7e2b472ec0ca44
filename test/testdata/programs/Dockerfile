# Large programs, as Debian builds them.
FROM python:3.11-slim-bookworm
RUN apt-get update && apt-get install -y --no-install-recommends chromium chromium-driver python3-selenium python3-torch
RUN apt-get install -y --no-install-recommends chromium-headless-shell
COPY server.py /app/
ENTRYPOINT ["/usr/bin/python3", "/app/server.py"]
