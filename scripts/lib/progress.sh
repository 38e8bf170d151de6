# shellcheck shell=bash
# Shows that a long step of the demo's set-up is getting on. Source it after env.sh, with pipefail set.

progress_seconds=5

# Runs a command under a title, and returns its status. All output goes to standard error. If $growing_folder is
# set, its size is shown while the command is silent.
with_progress() { # TITLE CMD...
  local began=$SECONDS
  say "$1"
  "${@:2}" 2>&1 | report_progress >&2 || return
  echo "    done in $((SECONDS - began)) s" >&2
}

# Passes its input on, but only some of the build's hundreds of "[12/340] …" lines, and fills each silence with a line.
report_progress() {
  local began=$SECONDS counted_at=$((SECONDS - progress_seconds)) line='' part status size
  while true; do
    status=0
    IFS= read -r -t "$progress_seconds" part || status=$?
    line+=$part
    if ((status > 128)); then
      size=$([ ! -d "${growing_folder:-}" ] || du -sh "$growing_folder" 2>/dev/null | cut -f1) || true
      echo "    still working after $((SECONDS - began)) s${size:+, with $size in $growing_folder}"
      continue
    fi
    if [[ $line =~ ^\[([0-9]+)/([0-9]+)\] ]]; then
      if ((BASH_REMATCH[1] > 0 && SECONDS - counted_at >= progress_seconds)); then
        echo "    built ${BASH_REMATCH[1]} of ${BASH_REMATCH[2]} files"
        counted_at=$SECONDS
      fi
    elif [ -n "$line" ]; then
      echo "    ${line#==> }"
    fi
    ((status == 0)) || return 0
    line=''
  done
}
