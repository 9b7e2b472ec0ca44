# The emulated KVM host of "make test-kvm", and the QEMU that runs it. The context is scripts/.
ARG BASE=python:3.11-slim-bookworm

# The host is a Debian server as a cloud would give it.
FROM $BASE AS host
RUN apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
      linux-image-6.12-cloud-amd64 systemd-sysv udev dbus dbus-user-session libpam-systemd \
      openssh-server sudo e2fsprogs procps docker.io
COPY requirements.txt /tmp/
RUN python3 -m venv /opt/client && /opt/client/bin/pip install --no-cache-dir $(grep -v '^ruff\|^mypy' /tmp/requirements.txt)
# The empty password is safe, as the host has no network beyond its container.
RUN useradd --create-home --shell /bin/bash --groups kvm --password '' tester \
 && echo 'tester ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/tester \
 && echo 'PermitEmptyPasswords yes' >/etc/ssh/sshd_config.d/tester.conf \
 && printf '[Match]\nName=e*\n[Network]\nAddress=10.0.2.15/24\n' >/etc/systemd/network/wired.network \
 && printf '/dev/vda / ext4 defaults 0 0\n/dev/vdb /srv ext4 noinit_itable 0 0\n' >/etc/fstab \
 && systemctl enable systemd-networkd && systemctl mask timers.target getty.target
# Few tests need Docker, so its socket starts it. Its rules and its bridge would show in the tests of leaks.
RUN mkdir -p /etc/docker && echo '{"bridge": "none", "iptables": false, "ip-forward": false}' >/etc/docker/daemon.json \
 && systemctl disable docker.service containerd.service && systemctl enable docker.socket \
 && systemctl mask systemd-networkd-wait-online.service

# QEMU before 8.1 crashes a guest whose second CPU runs code that the first is patching.
FROM $BASE AS qemu
RUN apt-get update \
 && echo "deb $(apt-get indextargets --format '$(REPO_URI)' 'Codename: bookworm' 'Identifier: Packages' | head -n 1) bookworm-backports main" \
      >/etc/apt/sources.list.d/backports.list \
 && apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends -t bookworm-backports \
      qemu-system-x86 qemu-utils openssh-client e2fsprogs

FROM qemu AS disk
COPY --from=host / /tree
RUN cd /tree && echo kvm-host >etc/hostname && echo '127.0.0.1 localhost kvm-host' >etc/hosts && mkdir /host \
 && cp boot/vmlinuz-* /host/vmlinuz && cp boot/initrd.img-* /host/initrd \
 && mke2fs -q -t ext4 -E lazy_itable_init=0 -d . /root.raw 32G && qemu-img convert -O qcow2 /root.raw /host/root.qcow2 && rm /root.raw

FROM qemu
COPY --from=disk /host /host
