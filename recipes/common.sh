# Sourced by the recipes. PYTHON chooses the interpreter; by default it is the checkout's .venv, if there is one.
set -euo pipefail
recipes=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
if [[ -z ${PYTHON:-} ]]; then
  PYTHON=python3
  [[ -x $recipes/../.venv/bin/python ]] && PYTHON=$recipes/../.venv/bin/python
fi

train() {
  exec "$PYTHON" -m verl_lite.main_ppo "$@"
}

# Writes data/gsm8k once. GSM8K_SOURCE names a folder with the original JSONL files, in place of the hub.
prepare_gsm8k() {
  [[ -f data/gsm8k/train.parquet && -f data/gsm8k/test.parquet ]] ||
    "$PYTHON" -m verl_lite data gsm8k --out data/gsm8k ${GSM8K_SOURCE:+--source "$GSM8K_SOURCE"}
}
