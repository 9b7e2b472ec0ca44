# shellcheck shell=bash disable=SC2154 # dev_dir comes from common.sh
# Finds or starts a Docker engine, and a base image that it can build on.

engine_pidfile=
stand_in=openenvvm-stand-in:1

# need_docker uses the engine that answers, or else starts a private one that
# leaves the host's bridge, firewall and forwarding alone.
need_docker() {
  docker version >/dev/null 2>&1 && return
  need dockerd=docker.io
  local state=$dev_dir/docker
  mkdir -p "$state"
  export DOCKER_HOST=unix://$state/sock
  export OPENENVVM_TEST_BUILD_NETWORK=host
  docker version >/dev/null 2>&1 && return

  say "No Docker engine answers; starting a private one in $state until this command ends"
  echo '{}' >"$state/daemon.json"
  as_root rm -f "$state/pid"
  # Its own session keeps Ctrl-C from ending the engine before its clients.
  as_root setsid dockerd --config-file "$state/daemon.json" --bridge=none --iptables=false --ip-forward=false \
    --data-root "$state/data" --exec-root "/run/openenvvm-dev-$(id -u)" --pidfile "$state/pid" \
    --group "$(id -gn)" -H "$DOCKER_HOST" >"$state/log" 2>&1 &
  engine_pidfile=$state/pid
  for _ in $(seq 120); do
    docker version >/dev/null 2>&1 && return
    sleep 0.5
  done
  die "the private Docker engine did not start; see $state/log"
}

stop_private_docker() {
  [ -n "$engine_pidfile" ] && [ -f "$engine_pidfile" ] || return 0
  as_root kill "$(cat "$engine_pidfile")"
  wait
}

has_image() { docker image inspect "$1" >/dev/null 2>&1; }

# need_base_image pulls the examples' base image, or else builds a stand-in.
need_base_image() {
  local base=python:3.11-slim-bookworm
  if ! has_image "$stand_in"; then
    has_image "$base" && return
    say "Pulling $base"
    timeout 300 docker pull -q "$base" >/dev/null 2>&1 && return
    say "No image can be pulled; building $stand_in from this machine's apt sources"
    build_stand_in
  fi
  export OPENENVVM_TEST_BASE_IMAGE=$stand_in
}

# apt_source SUITE prints the address that this machine gets a suite from.
apt_source() {
  # shellcheck disable=SC2016 # apt expands these
  apt-get indextargets --format '$(REPO_URI)' "Codename: $1" 'Identifier: Packages' | sed -n 1p
}

# build_stand_in makes a Debian 12 image that can replace both python:slim and
# OpenEnv's base image, and that trusts the certificates this machine trusts.
build_stand_in() {
  need debootstrap=debootstrap
  local root=$dev_dir/stand-in certs=/etc/ssl/certs/ca-certificates.crt main security
  as_root apt-get update -qq || true
  main=$(apt_source bookworm)
  security=$(apt_source bookworm-security)
  if [ -z "$main" ] || [ -z "$security" ]; then
    die "the stand-in needs apt sources for bookworm and bookworm-security; add them, or set up a registry mirror"
  fi

  as_root rm -rf --one-file-system "$root"
  as_root debootstrap --variant=minbase --include=python3,python3-pip,python3-venv,curl,ca-certificates \
    bookworm "$root" "$main" >/dev/null
  printf 'deb %s bookworm main\ndeb %s bookworm-security main\n' "$main" "$security" |
    as_root tee "$root/etc/apt/sources.list" >/dev/null
  as_root cp "$certs" "$root$certs"
  as_root cp -rL /usr/local/share/ca-certificates "$root/usr/local/share/"
  as_root ln -s python3 "$root/usr/bin/python"
  as_root rm -f "$root"/usr/lib/python3*/EXTERNALLY-MANAGED "$root"/var/cache/apt/archives/*.deb
  as_root chroot "$root" env -i PATH=/usr/bin PIP_CERT="$certs" pip install -q --no-cache-dir --root-user-action=ignore uv
  # Dockerfiles copy these from the root of uv's own image.
  as_root ln "$root/usr/local/bin/uv" "$root/usr/local/bin/uvx" "$root/"
  as_root tar -C "$root" -c . | docker import \
    -c 'ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin LANG=C.UTF-8' \
    -c "ENV SSL_CERT_FILE=$certs PIP_CERT=$certs" - "$stand_in" >/dev/null
  as_root rm -rf --one-file-system "$root"
}
