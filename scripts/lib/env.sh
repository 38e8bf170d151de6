# shellcheck shell=bash
# Where things live, and the environment that every script works in. Source it.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
cache=${GRADKEEL_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/gradkeel}
toolchain=$cache/toolchain
debian=$toolchain/debian
dist=$root/build/release/dist

say() { echo "==> $*" >&2; }

die() {
  echo "${0##*/}: $*" >&2
  exit 1
}

use_toolchain() {
  # Unpacked Debian programs come last, so the host's own win.
  export PATH=$dist/bin:$toolchain/bin:$PATH:/usr/sbin:/sbin:$debian/wrappers
  export CC=$toolchain/bin/x86_64-conda-linux-gnu-gcc CXX=$toolchain/bin/x86_64-conda-linux-gnu-g++
  export CMAKE_PREFIX_PATH=$toolchain GRADKEEL_CACHE=$cache
  export PYTHONPATH=$dist/python${PYTHONPATH:+:$PYTHONPATH} PYTHONNOUSERSITE=1
  # Paths relative to the checkout let every clone share one compiler cache.
  export CCACHE_DIR=$cache/ccache CCACHE_BASEDIR=$root CCACHE_NOHASHDIR=1 CCACHE_COMPILERCHECK=content
  export CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime # for the precompiled header
}

# Prints the calling script's opening comment, and exits.
usage() {
  sed -n '2,/^[^#]/s/^# \?//p' "$0" >&2
  exit 2
}

static_busybox() {
  local path
  for path in /usr/bin/busybox /bin/busybox "$debian/usr/bin/busybox" "$debian/bin/busybox"; do
    [ -x "$path" ] && ! ldd "$path" >/dev/null 2>&1 && echo "$path" && return
  done
  return 1
}

cni_plugins() {
  local path
  for path in /usr/lib/cni /opt/cni/bin /usr/libexec/cni "$debian/usr/lib/cni"; do
    [ -x "$path/bridge" ] && echo "$path" && return
  done
  return 1
}
