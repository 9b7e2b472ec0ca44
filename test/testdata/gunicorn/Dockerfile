FROM python:3.11-slim-bookworm
RUN pip install --no-cache-dir gunicorn
COPY app.py start /app/
WORKDIR /app
# Nothing in the command tells that there is a watchdog.
CMD ["/bin/sh", "start"]
