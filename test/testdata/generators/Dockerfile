FROM python:3.11-slim-bookworm
# A venv, as in OpenEnv's template.
RUN python -m venv /venv && /venv/bin/pip install --no-cache-dir --no-compile numpy
COPY server.py /app/
WORKDIR /app
CMD ["/bin/sh", "-c", "/venv/bin/python server.py; exit $?"]
