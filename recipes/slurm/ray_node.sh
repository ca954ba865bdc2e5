#!/usr/bin/env bash
# ray_node.sh PYTHON [HEAD_ADDRESS]: runs this node's part of the job's Ray until stdin closes.
# With no address it is the head. Prints a line that starts with "ready" or "failed".
set -euo pipefail
python=$1 head=${2:-}
folder=$(mktemp -d "${RAY_TMPDIR:-/tmp}/verl-$SLURM_JOB_ID-XXXX")
ray='' ready=''

stop() {
  [[ $ready ]] || { cat "$folder/start.log" || true; echo "failed on $SLURMD_NODENAME"; }
  [[ $ray ]] && kill -KILL -- "-$ray" 2> /dev/null || true  # Its process group. Another job's Ray may be on this node.
  wait 2> /dev/null
  rm -rf "$folder"
}
trap stop EXIT
trap '' USR1 TERM  # These warnings are for the trainer, which needs Ray in order to save.

# The address at which Slurm reaches this node. Where the node's own name means loopback to it, Ray chooses.
node_address() {
  local name address
  name=$(scontrol show node "$SLURMD_NODENAME" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
  address=$("$python" -c 'import socket, sys; print(socket.gethostbyname(sys.argv[1]))' "$name")
  [[ $address == 127.* && $address != "$name" ]] || echo "$address"
}

# Port 0 is any free port, so jobs that share a node cannot collide.
options=(--block --temp-dir="$folder" --num-cpus="$SLURM_CPUS_ON_NODE" --disable-usage-stats
  --min-worker-port=0 --max-worker-port=0 --dashboard-agent-listen-port=0)
address=$(node_address)
[[ -z $address ]] || options+=(--node-ip-address="$address")
if [[ $head ]]; then
  options+=(--address="$head")
else
  # Where ray[client] is installed, its server always starts, and it alone does not take port 0.
  client_port=$("$python" -c 'import grpc, socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])' \
    2> /dev/null || true)
  options+=(--head --port=0 --include-dashboard=false ${client_port:+--ray-client-server-port="$client_port"})
  # Ray's head asks cloud metadata addresses where it runs unless this file is in its HOME.
  echo 'provider: {type: local}' > "$folder/ray_bootstrap_config.yaml"
  PYTHONUSERBASE=$("$python" -c 'import site; print(site.getuserbase())')
  export PYTHONUSERBASE HOME=$folder
fi

export RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=1 RAY_worker_niceness=0
export RAY_enable_worker_prestart=0 RAY_prestart_worker_first_driver=0
: > "$folder/start.log"
# Ray's processes handle SIGTERM themselves, so only a mask that they inherit keeps it from them.
deaf='import os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])'
setsid "$python" -c "$deaf" -m ray.scripts.scripts start "${options[@]}" \
  >> "$folder/start.log" 2>&1 < /dev/null &
ray=$!
until grep -q 'will now block' "$folder/start.log"; do
  kill -0 "$ray" 2> /dev/null || exit 1
  sleep 0.2
done
ready=${head:-$(cat "$folder/ray_current_cluster")}
echo "ready $ready"
read -r || true
