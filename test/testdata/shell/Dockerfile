FROM python:3.11-slim-bookworm AS full
RUN programs=$(dpkg -L bash coreutils dash findutils grep sed tar | grep '^/.*bin/.') \
 && mkdir -p /out/etc /out/root && mkdir -m 1777 /out/tmp && cp /etc/passwd /etc/group /out/etc/ \
 && cp --parents -L $programs $(ldd $programs 2>/dev/null | grep -o '[[:space:]]/[^ ]*' | sort -u) /out/

FROM scratch
COPY --from=full /out /
CMD ["bash"]
