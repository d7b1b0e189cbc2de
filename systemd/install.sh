#!/usr/bin/env bash
# Installs prefetchd as a service. Safe to run again, which is how to upgrade: it keeps the config.
#
#   install.sh [--mount] [--no-start]
#     --mount     also install the built-in mount's extra (needs fuse3, libfuse3-dev and gcc)
#     --no-start  do not enable or restart the service
#
# From a checkout, it builds a virtual environment in /opt/prefetchd. From an installed package,
# or with PREFETCHD=/path/to/prefetchd, it uses that command. DESTDIR stages the files elsewhere.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
root=${DESTDIR:-}
extra="" start=yes
for word in "$@"; do
  case $word in
    --mount) extra="[mount]" ;;
    --no-start) start="" ;;
    *) sed -n '2,9s/^# \?//p' "$0" >&2; exit 2 ;;
  esac
done
if [ -z "$root" ] && [ "$(id -u)" != 0 ]; then
  echo "install.sh: run this as root" >&2
  exit 2
fi
umask 022

command=${PREFETCHD:-}
if [ -z "$command" ] && [ -f "$here/../pyproject.toml" ]; then
  # The system's Python, since the service's user cannot run one in somebody's home.
  [ -x "$root/opt/prefetchd/bin/pip" ] || "${PYTHON:-/usr/bin/python3}" -m venv "$root/opt/prefetchd"
  # A mount that was installed before may need more in this release.
  if "$root/opt/prefetchd/bin/pip" show --quiet pyfuse3 2>/dev/null; then extra="[mount]"; fi
  "$root/opt/prefetchd/bin/pip" install --quiet --disable-pip-version-check --compile \
    -c "$here/../constraints.txt" "$(dirname "$here")$extra"
  command=$root/opt/prefetchd/bin/prefetchd
elif [ -z "$command" ]; then
  command=${here%/lib*/python*}/bin/prefetchd
fi
if [ ! -x "$command" ]; then
  echo "install.sh: $command is not there; set PREFETCHD to the command's path" >&2
  exit 2
fi

mkdir -p "$root"/usr/local/bin "$root"/etc/systemd/system "$root"/etc/prefetchd/{conf.d,mounts}
[ "$command" -ef "$root/usr/local/bin/prefetchd" ] || ln -sfn "$command" "$root/usr/local/bin/prefetchd"
install -m 644 "$here"/*.service "$root/etc/systemd/system/"
[ -e "$root/etc/prefetchd/prefetchd.toml" ] || install -m 644 "$here/prefetchd.toml" "$root/etc/prefetchd/"
[ -z "$root" ] || exit 0

id prefetchd >/dev/null 2>&1 || useradd --system --user-group --no-create-home --home-dir / --shell /usr/sbin/nologin prefetchd
if [ -d /run/systemd/system ]; then
  systemctl daemon-reload
  if [ -n "$start" ]; then
    systemctl enable --quiet prefetchd
    systemctl restart prefetchd
  fi
fi
echo "Installed. Add tables to /etc/prefetchd/prefetchd.toml, then: systemctl reload prefetchd"
