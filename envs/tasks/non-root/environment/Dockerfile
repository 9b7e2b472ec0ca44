FROM python:3.11-slim-bookworm
RUN useradd --create-home worker \
    && mkdir /data && touch /data/open /data/secret && chmod 600 /data/secret
