FROM python:3.11-slim-bookworm
# Before version 22 its watchdog went by the wall clock.
RUN pip install --no-cache-dir gunicorn && pip install --no-cache-dir --target /old gunicorn==21.2.0
COPY app.py start /app/
WORKDIR /app
# Nothing in the command tells that there is a watchdog.
CMD ["/bin/sh", "start"]
