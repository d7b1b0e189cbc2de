#!/usr/bin/env bash
# Installs prefetchd as a service. Safe to run again, which is how to upgrade: it keeps the config.
#
#   install.sh [--mount] [--no-start]
#     --mount     also install the built-in mount's extra, which needs FUSE and a C compiler
#     --no-start  do not enable or restart the service
#
# From a checkout, it builds a virtual environment in /opt/prefetchd, on $PYTHON or else on a Python
# that it finds on PATH. From an installed package, or with PREFETCHD=/path/to/prefetchd, it uses
# that command. DESTDIR stages the files elsewhere.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
root=${DESTDIR:-}
extra="" start=yes
for word in "$@"; do
  case $word in
    --mount) extra="[mount]" ;;
    --no-start) start="" ;;
    *) sed -n '2,10s/^# \?//p' "$0" >&2; exit 2 ;;
  esac
done

fail() {
  printf 'install.sh: %s\n' "$1" >&2
  shift
  [ $# = 0 ] || printf '  %s\n' "$@" >&2
  exit 2
}

[ -n "$root" ] || [ "$(id -u)" = 0 ] || fail "run this as root"
umask 022
venv=$root/opt/prefetchd
venv_parts=(bin include lib lib64 pyvenv.cfg) # the directory may hold more, even this checkout

# Prints the real path of the Python $1 if the service can run on it, or else fails and prints why not.
judge() {
  local said
  said=$("$1" -I -c '
import os, sys
def refuse(why):
    print(why)
    sys.exit(1)
version = "%d.%d" % sys.version_info[:2]
if sys.version_info < (3, 10):
    refuse("is Python " + version + ", which is too old")
real = os.path.realpath(sys.executable)
homes = ["/home", "/root", "~", "~" + os.environ.get("SUDO_USER", "")]
homes = [os.path.realpath(os.path.expanduser(home)) for home in homes]
for path in real, os.path.realpath(sys.base_prefix):
    while path != "/":
        if path in homes:
            refuse("is in a home, " + path + ", which the service cannot rely on")
        if not os.stat(path).st_mode & 1:
            refuse("needs " + path + ", which is closed to other users")
        path = os.path.dirname(path)
try:
    import ensurepip, venv
except ImportError:
    refuse("lacks venv or ensurepip, which Debian and Ubuntu have in python" + version + "-venv")
print(real)
' 2>/dev/null </dev/null) && [ -x "$said" ] && echo "$said" && return
  echo "${said:-does not run as a Python}"
  return 1
}

find_python() {
  local directories directory candidate refusals=() seen=" "
  # The distribution's own comes first, since it gets security updates.
  [[ :$PATH: != *:/usr/bin:* ]] || local PATH=/usr/bin:$PATH
  IFS=: read -ra directories <<<"$PATH"
  for directory in "${directories[@]}"; do
    for candidate in "$directory"/python3 "$directory"/python3.[1-9][0-9]; do
      [[ -x $candidate && $seen != *" $(realpath "$candidate") "* ]] || continue
      seen+="$(realpath "$candidate") "
      python=$(judge "$candidate") && return
      refusals+=("$candidate $python")
    done
  done
  fail "found no Python 3.10 or later that has venv and that the service's user can run" \
    ${refusals[@]+"${refusals[@]}"} \
    "On Debian 12, Ubuntu 22.04 or later: apt install python3-venv" \
    "On RHEL 8 or 9, or Amazon Linux 2023: dnf install python3.11" \
    "Or name one that is not on PATH: sudo PYTHON=/path/to/python3 $0"
}

setting() { "$python" -I -c "import sysconfig; print(sysconfig.get_config_var('$1'))"; }

# pyfuse3 has no wheels, so pip compiles it.
require_build_tools() {
  local lacking=() apt="" dnf="" version compiler
  lacks() { lacking+=("$1") apt+=" $2" dnf+=" $3"; }
  version=$(setting py_version_short) compiler=${CC:-$(setting CC)}
  command -v fusermount3 >/dev/null || lacks fusermount3 fuse3 fuse3
  command -v pkg-config >/dev/null || lacks pkg-config pkg-config pkgconf-pkg-config
  pkg-config --exists fuse3 2>/dev/null || lacks "libfuse's headers" libfuse3-dev fuse3-devel
  command -v "${compiler%% *}" >/dev/null || lacks "a C compiler (${compiler%% *})" gcc gcc
  [ -f "$(setting INCLUDEPY)/Python.h" ] ||
    lacks "the headers of $python" "python$version-dev" "python$version-devel"
  [ -z "$apt" ] || fail "the built-in mount needs what this machine lacks:" "${lacking[@]/#/- }" \
    "On Debian or Ubuntu: apt install$apt" "On RHEL or Amazon Linux: dnf install$dnf"
}

# Undoes a rebuild that did not finish, so that a service that worked still does.
put_back() {
  local part
  [ -d "$venv/.previous" ] || return 0
  for part in "${venv_parts[@]}"; do
    [ -e "$venv/.previous/$part" ] || [ -L "$venv/.previous/$part" ] || continue
    rm -rf "${venv:?}/$part"
    mv "$venv/.previous/$part" "$venv/"
  done
  rmdir "$venv/.previous"
}

make_venv() {
  local part
  mkdir -p "$venv/.previous"
  trap put_back EXIT
  for part in "${venv_parts[@]}"; do
    [ ! -e "$venv/$part" ] && [ ! -L "$venv/$part" ] || mv "$venv/$part" "$venv/.previous/"
  done
  "$python" -I -m venv "$venv" || fail "$python could not make $venv; mend that, and run this again"
}

build() {
  local python="" present has_mount="" is_sound="" pins=(-c "$here/../constraints.txt")
  if [ -n "${PYTHON:-}" ]; then
    python=$(judge "$PYTHON") ||
      fail "PYTHON=$PYTHON $python" "Name a Python 3.10 or later outside any home, or unset PYTHON."
  fi
  put_back
  # A mount that was installed before may need more in this release.
  for present in "$venv"/lib/python*/site-packages/pyfuse3*; do
    [ ! -e "$present" ] || has_mount=yes extra="[mount]"
  done
  if present=$(judge "$venv/bin/python") && [ "${python:=$present}" = "$present" ]; then
    # Its pip is gone if it never had one, or if the system's python3 is now another version.
    [ -e "$venv/lib/.unfinished" ] || [ ! -f "$venv/pyvenv.cfg" ] ||
      ! "$venv/bin/python" -I -m pip --version &>/dev/null || is_sound=yes
  fi
  [ -n "$python" ] || find_python
  [ -z "$extra" ] || [[ $is_sound && $has_mount ]] || require_build_tools
  # Some of the pinned releases need Python 3.11.
  [ "$(setting py_version_short)" != 3.10 ] || pins=(-c /dev/null)

  if [ -z "$is_sound" ]; then
    echo "Building $venv on $python."
    make_venv
  fi
  # A pip that is cut short can leave a package in part, and would later take it for whole.
  touch "$venv/lib/.unfinished"
  if ! "$venv/bin/python" -I -m pip install --quiet --disable-pip-version-check --compile \
    "${pins[@]}" "$(dirname "$here")$extra"; then
    [ -z "$extra" ] || require_build_tools
    fail "pip could not install prefetchd, and says why above; mend that, and run this again"
  fi
  rm -rf "$venv/lib/.unfinished" "$venv/.discarded"
  # In one step, so that a part of it is never put back.
  [ ! -d "$venv/.previous" ] || mv "$venv/.previous" "$venv/.discarded"
  rm -rf "$venv/.discarded"
}

command=${PREFETCHD:-}
if [ -z "$command" ] && [ -f "$here/../pyproject.toml" ]; then
  build
  command=$venv/bin/prefetchd
elif [ -z "$command" ]; then
  command=${here%/lib*/python*}/bin/prefetchd
fi
[ -x "$command" ] || fail "$command is not there; set PREFETCHD to the command's path"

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
