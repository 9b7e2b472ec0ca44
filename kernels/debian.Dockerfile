# Obtains Debian's cloud kernel through the base image's own apt sources, so
# that mirrors work. The package is only unpacked: none of its scripts run.
# The step runs on the engine's own CPU, so another CPU's kernel needs no emulation.
FROM --platform=$BUILDPLATFORM debian:12-slim AS debian
ARG TARGETARCH
USER 0
WORKDIR /tmp/kernel
RUN set -e; \
    for_target="-o APT::Architecture=$TARGETARCH -o APT::Architectures=$TARGETARCH"; \
    apt-get $for_target update; \
    meta=linux-image-6.12-cloud-$TARGETARCH; \
    package=$(apt-cache $for_target depends "$meta" | sed -n 's/.*Depends: \(linux-image-.*\)/\1/p' | head -n 1); \
    if [ -z "$package" ]; then \
        echo "apt has no $meta. The base image must be Debian 12 with bookworm-security among its sources." >&2; \
        exit 1; \
    fi; \
    apt-get $for_target download "$package"; \
    dpkg-deb -x ./*.deb tree; \
    mkdir /out; \
    cp tree/boot/vmlinuz-* /out/vmlinuz; \
    order=10; \
    for module in virtio_mmio virtio_blk failover net_failover virtio_net overlay virtio_balloon; do \
        order=$((order + 1)); \
        find tree -name "$module.ko.xz" -exec cp {} "/out/$order-$module.ko.xz" ';'; \
    done; \
    rm -rf tree ./*.deb

FROM scratch
COPY --from=debian /out/ /
