"""Writes GSM8K (Cobbe et al. 2021) in verl's row format."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from verl_lite.config.schema import DataConfig
from verl_lite.data.files import read_files
from verl_lite.data.records import Record
from verl_lite.errors import DataError

DATA_SOURCE = "openai/gsm8k"
INSTRUCTION = 'Let\'s think step by step and output the final answer after "####".'  # verl's, so that scores compare.


def prepare_gsm8k(out: Path, source: Path | None) -> dict[str, int]:
    """Writes train.parquet and test.parquet into `out`, and returns the rows in each by file name."""
    tables = {f"{split}.parquet": _convert(_find_split(split, source), split) for split in ("train", "test")}
    out = out.expanduser()
    try:
        out.mkdir(parents=True, exist_ok=True)
        for name, table in tables.items():
            pq.write_table(table, out / name)
    except OSError as error:
        raise DataError(f"Cannot write to {out}: {error}") from error
    return {name: table.num_rows for name, table in tables.items()}


def _find_split(split: str, source: Path | None) -> Path:
    if source is not None:
        if not (path := source.expanduser() / f"{split}.jsonl").is_file():
            raise DataError(f"{path} does not exist. --source is the folder with GSM8K's train.jsonl and test.jsonl.")
        return path
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(DATA_SOURCE, f"main/{split}-00000-of-00001.parquet", repo_type="dataset"))
    except Exception as error:  # The hub client passes on the errors of whichever HTTP library it uses.
        raise DataError(
            f"Cannot download {DATA_SOURCE} from the Hugging Face hub: {error}\n"
            "Fetch train.jsonl and test.jsonl from github.com/openai/grade-school-math, and pass --source FOLDER."
        ) from error


def _convert(path: Path, split: str) -> pa.Table:
    rows: list[Record] = []
    for place, record in read_files([str(path)], DataConfig(prompt_key="question")):
        question, answer = record.get("question"), record.get("answer")
        if not isinstance(question, str) or not isinstance(answer, str) or "####" not in answer:
            raise DataError(f"{place}: a GSM8K row has a 'question', and an 'answer' that ends in '#### <number>'.")
        truth = answer.rpartition("####")[2].strip().replace(",", "")
        rows.append(
            {
                "data_source": DATA_SOURCE,
                "prompt": [{"role": "user", "content": f"{question} {INSTRUCTION}"}],
                "ability": "math",
                "reward_model": {"style": "rule", "ground_truth": truth},
                "extra_info": {"split": split, "index": len(rows), "answer": answer, "question": question},
            }
        )
    return pa.Table.from_pylist(rows)
