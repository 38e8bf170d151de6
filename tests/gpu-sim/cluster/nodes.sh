# shellcheck shell=bash disable=SC2154  # $root, $state and $toolchain are the caller's
# The part of scripts/cluster that gives its nodes simulated GPUs.

simulator=$root/tests/gpu-sim

simulator_python() { PYTHONPATH=$simulator python "$@"; }

# A machine for each node, and a runc that puts containers on it.
create_gpus() { # NODES GPUS
  local i folder
  mkdir -p "$state/gpu-sim"/{lib,fabric}
  # Copies, so that a build cannot change them under a running pod.
  cp "$root"/build/release/gpu-sim/lib*.so* "$state/gpu-sim/lib"
  chmod -R a+rX "$state/gpu-sim/lib"
  chmod 777 "$state/gpu-sim/fabric"
  for ((i = 0; i < $1; i++)); do
    folder=$state/node-$i
    python "$simulator/machine.py" create "$folder/gpus" "$2" --name "node-$i" >/dev/null
    cat >"$folder/runc" <<END
#!/bin/sh
case " \$* " in
  *" create "*) PYTHONPATH="$simulator" "$toolchain/bin/python" -S "$simulator/cluster/runtime.py" "$folder" "\$@" || exit ;;
esac
exec runc "\$@"
END
    chmod +x "$folder/runc"
  done
}

start_gpu_plugins() { # NODE_FOLDER
  spawn "gpu-plugins-${1##*/}" simulator_python "$simulator/cluster/kubelet_plugins.py" serve "$1"
}

# Only now, since a kubelet that starts deletes its node's ResourceSlices.
publish_gpus() { # NODES GPUS
  local i
  for ((i = 0; i < $1; i++)); do
    wait_for 120 "the GPUs of node-$i" inside kubectl wait --timeout=0 "node/node-$i" \
      --for="jsonpath={.status.allocatable.nvidia\.com/gpu}=$2"
  done
  simulator_python "$simulator/cluster/kubelet_plugins.py" objects "$state"/node-* | inside kubectl create -f - >/dev/null
}
