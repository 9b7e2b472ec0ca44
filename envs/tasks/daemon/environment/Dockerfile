FROM python:3.11-slim-bookworm
RUN echo served >/srv/index.html
