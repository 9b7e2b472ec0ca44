# An image with the habits of real ones that a VM could fail to serve.
FROM python:3.11-slim-bookworm
RUN apt-get update && apt-get install -y --no-install-recommends acl git && pip install --no-cache-dir uv
ENV PYTHONDONTWRITEBYTECODE=1 GREETING="two words" GODEBUG=inittrace=1
RUN mkdir -p /task/private && cd /task && echo 'NAME = "ops"' >ops.py && touch private/solution.py && git init -q && git add -A && \
    git -c user.name=a -c user.email=a@example.invalid commit -qm start && chmod 700 private
RUN echo readable >/note && chmod 600 /note && setfacl -m u:1000:r /note && ln -s /proc/1/fd/1 /var/log/server.log
RUN mkdir -p /data/old /projects && echo first >/data/one && ln /data/one /data/two && chown -R 1000:1000 /data /task /projects && chown 0 /task/private
COPY --chown=1000:1000 flat /projects/flat
COPY --chown=1000:1000 nested /projects/nested
USER 1000:1000
ENV UV_CACHE_DIR=/tmp/uv HOME=/tmp
RUN cd /projects/flat && uv sync && cd ../nested && uv sync && uv cache clean
COPY observe.py /
VOLUME /data /empty
CMD ["python", "/observe.py"]
