# What the templates share. They set $python and $recipes, and then source this file.

job_folder=$(mktemp -d "${RAY_TMPDIR:-/tmp}/verl-$SLURM_JOB_ID-XXXX")  # Short, because Ray keeps sockets in it.
# The token travels in the environment alone: every user of a node can read command lines.
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 VLLM_NO_USAGE_STATS=1 PYTHONUNBUFFERED=1
unset RAY_ADDRESS

# A step would inherit the job's requests: totals that fewer nodes cannot meet, and shares that imply --exact.
step=(env -u SLURM_GPUS -u SLURM_GPUS_PER_TASK -u SLURM_CPUS_PER_TASK -u SRUN_CPUS_PER_TASK -u SLURM_CPUS_PER_GPU
  -u SLURM_TRES_PER_TASK -u SLURM_MEM_PER_CPU -u SLURM_MEM_PER_GPU -u SLURM_MEM_PER_NODE
  srun --overlap --mem=0 --ntasks-per-node=1)

trainer='' time_is_short='' lifelines=() launchers=()
trap 'time_is_short=yes; pass_on USR1' USR1
trap 'time_is_short=; pass_on TERM' TERM
trap finish EXIT

# A template cannot ask for these by the GPU: sbatch would then refuse a job with no GPU, or with a --mem of its own.
gpus=${SLURM_GPUS_ON_NODE:-0}
memory=${SLURM_MEM_PER_NODE:-$((${SLURM_MEM_PER_GPU:-0} * gpus))}
((memory)) || memory=$((${SLURM_MEM_PER_CPU:-0} * SLURM_CPUS_ON_NODE))
if ((SLURM_CPUS_ON_NODE < 4 * gpus || (memory && memory < 16384 * gpus))); then
  echo "Warning: $SLURM_CPUS_ON_NODE CPUs and $memory MiB a node are little for $gpus GPU(s)." \
    "Submit with --cpus-per-task=$((8 * gpus)) --mem=$((48 * gpus))G, as verl-lite submit does."
fi

# Starts the head here and a Ray node on each other node, and returns once all have joined.
start_ray() {
  local others=$((SLURM_JOB_NUM_NODES - 1)) node=(bash "$recipes/slurm/ray_node.sh" "$python")
  launch_nodes head 1 "${node[@]}"
  RAY_ADDRESS=$(sed -n 's/^ready //p' "$job_folder/head.log")
  if ((others)); then
    # A step that names no GPUs is given the job's total by the controller, so there it names a node's share.
    launch_nodes others "$others" "${step[@]}" --nodes="$others" --ntasks="$others" --exclude="$SLURMD_NODENAME" \
      --whole --export=ALL --kill-on-bad-exit=0 --wait=0 ${SLURM_GPUS:+"--gpus-per-node=$gpus"} \
      "${node[@]}" "$RAY_ADDRESS"
  fi
  # The head runs under another HOME (see ray_node.sh). This gives its workers the real one back.
  RAY_JOB_CONFIG_JSON_ENV_VAR=$("$python" -c \
    'import json, os; print(json.dumps({"runtime_env": {"env_vars": {"HOME": os.path.expanduser("~")}}}))')
  export RAY_ADDRESS RAY_JOB_CONFIG_JSON_ENV_VAR
  echo "Ray is up at $RAY_ADDRESS on $SLURM_JOB_NODELIST."
}

# launch_nodes NAME COUNT COMMAND...: the nodes live until their stdin closes, so they cannot outlive this script.
# Their output stays out of the job's log, which must end with the trainer's report.
launch_nodes() {
  local log=$job_folder/$1.log wanted=$2 deadline=$((SECONDS + ${VERL_LITE_RAY_TIMEOUT_S:-300})) lifeline ready
  : > "$log"
  exec {lifeline}> >(drop_lifelines; exec "${@:3}" >> "$log" 2>&1)
  lifelines+=("$lifeline") launchers+=($!)
  until ready=$(grep -c '^ready' "$log" || true); ((ready == wanted)); do
    if grep -q '^failed' "$log" || ! kill -0 $! 2> /dev/null || ((SECONDS > deadline)); then
      cat "$log"
      echo "Refused: Ray started on $ready of $wanted node(s) ($1). Its output is above."
      kill $! 2> /dev/null || true
      exit 2
    fi
    sleep 0.2
  done
}

drop_lifelines() {
  local lifeline
  for lifeline in ${lifelines[@]+"${lifelines[@]}"}; do exec {lifeline}>&-; done
}

# Runs the trainer and exits with its code. It is in the background because bash delays traps for a foreground command.
train() {
  local status program=(verl_lite.main_ppo)
  [[ -z ${VERL_LITE_DOCTOR:-} ]] || program=(verl_lite doctor)
  (drop_lifelines; RAY_TMPDIR=$job_folder exec "$python" -m "${program[@]}" "$@") &
  trainer=$!
  watch_for_preemption
  while kill -0 "$trainer" 2> /dev/null; do wait "$trainer" || true; done  # A trap ends a wait early.
  wait "$trainer" && status=0 || status=$?
  exit "$status"
}

# In a preemption's grace time, Slurm sends SIGTERM to the job's steps alone. This one is there to receive it.
watch_for_preemption() {
  local lifeline
  exec {lifeline}> >(
    drop_lifelines
    "${step[@]}" --nodes=1 --ntasks=1 --nodelist="$SLURMD_NODENAME" --gres=none --job-name=preemption cat &> /dev/null ||
      if scontrol show job "$SLURM_JOB_ID" | grep -q 'PreemptTime=[0-9]'; then kill -USR1 $$; fi
  )
  lifelines+=("$lifeline") launchers+=($!)
}

pass_on() {
  [[ $trainer ]] || exit $((128 + $(kill -l "$1")))
  kill -s "$1" "$trainer" 2> /dev/null || true
}

finish() {
  local status=$?
  trap '' USR1 TERM
  drop_lifelines
  wait ${launchers[@]+"${launchers[@]}"} 2> /dev/null || true
  rm -rf "$job_folder" 2> /dev/null || true
  if [[ $time_is_short ]] && ((status == 128 + $(kill -l USR1))); then requeue; fi
  exit "$status"
}

# The cap ends a job whose time limit is too short for it ever to finish a step.
requeue() {
  local cap=${VERL_LITE_MAX_REQUEUES:-20}
  if ((${SLURM_RESTART_COUNT:-0} >= cap)); then
    echo "Not requeued: the job has been restarted $cap times (VERL_LITE_MAX_REQUEUES)."
  else
    echo "Requeueing job $SLURM_JOB_ID."
    scontrol requeue "$SLURM_JOB_ID" || echo "Slurm did not requeue the job. Submit it again to resume."
  fi
}
