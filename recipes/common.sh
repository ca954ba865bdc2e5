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

# Writes data/NAME once. The second argument may name a folder with the original files, in place of the hub.
prepare() {
  [[ -f data/$1/train.parquet && -f data/$1/test.parquet ]] ||
    "$PYTHON" -m verl_lite data "$1" --out "data/$1" ${2:+--source "$2"}
}

prepare_gsm8k() {
  prepare gsm8k "${GSM8K_SOURCE:-}"
}
