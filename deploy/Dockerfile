# The pool's image. "make image" builds the binary for Linux into bin/image, which is the context.
ARG BASE=debian:12-slim
FROM ${BASE}

# A release of Firecracker, or nothing for none.
ARG FIRECRACKER=v1.16.1
# QEMU, for clusters without KVM. The chart uses it only with emulation.allow.
ARG QEMU=false
RUN set -e; \
    packages=ca-certificates; \
    if [ "$QEMU" = true ]; then \
        packages="$packages qemu-system-$([ "$(uname -m)" = aarch64 ] && echo arm || echo x86)"; \
    fi; \
    apt-get update; \
    apt-get install -y --no-install-recommends $packages; \
    rm -rf /var/lib/apt/lists/*

COPY openenvvm /usr/local/bin/
# Doctor also examines the builder, where no VM need run.
RUN [ -z "$FIRECRACKER" ] || { openenvvm doctor --install --firecracker-version "$FIRECRACKER" >/dev/null; jailer --version; }
ENTRYPOINT ["openenvvm"]
