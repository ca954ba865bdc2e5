"""Writes public data sets in verl's row format: GSM8K (Cobbe et al. 2021) and Geometry3K (Lu et al. 2021)."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from verl_lite.config.schema import DataConfig
from verl_lite.data.files import read_files
from verl_lite.data.records import BadRow, Record
from verl_lite.errors import DataError

GSM8K_INSTRUCTION = 'Let\'s think step by step and output the final answer after "####".'  # verl's, so scores compare.
GEOMETRY3K_INSTRUCTION = r"Reason first, between <think> and </think>. Then give the final answer in \boxed{}."


@dataclass(frozen=True)
class PublicSet:
    """`hub_file` and `source_file` have a place for the split. `origin` tells users where to get the second."""

    name: str
    hub_file: str
    source_file: str
    origin: str
    convert: Callable[[Record], Record]


def _gsm8k_row(record: Record) -> Record:
    question = record.get("question")
    answer = record.get("answer")
    if not isinstance(question, str) or not isinstance(answer, str) or "####" not in answer:
        raise BadRow("a GSM8K row has a 'question', and an 'answer' that ends in '#### <number>'")
    truth = answer.rpartition("####")[2].strip().replace(",", "")
    return _math_row(question, GSM8K_INSTRUCTION, answer, truth)


def _geometry3k_row(record: Record) -> Record:
    problem = record.get("problem")
    answer = record.get("answer")
    if not (isinstance(problem, str) and isinstance(answer, str) and record.get("images")):
        raise BadRow("a Geometry3K row has 'images', a 'problem' and an 'answer'")
    return _math_row(problem, GEOMETRY3K_INSTRUCTION, answer, answer) | {"images": record["images"]}


def _math_row(question: str, instruction: str, answer: str, truth: str) -> Record:
    return {
        "prompt": [{"role": "user", "content": f"{question} {instruction}"}],
        "ability": "math",
        "reward_model": {"style": "rule", "ground_truth": truth},
        "extra_info": {"answer": answer, "question": question},
    }


PUBLIC_SETS = {
    "gsm8k": PublicSet(
        name="openai/gsm8k",
        hub_file="main/{}-00000-of-00001.parquet",
        source_file="{}.jsonl",
        origin="github.com/openai/grade-school-math",
        convert=_gsm8k_row,
    ),
    "geo3k": PublicSet(
        name="hiyouga/geometry3k",
        hub_file="data/{}-00000-of-00001.parquet",
        source_file="{}-00000-of-00001.parquet",
        origin="that data set's folder data",
        convert=_geometry3k_row,
    ),
}


def write_public_set(public: PublicSet, out: Path, source: Path | None) -> dict[str, int]:
    """Writes train.parquet and test.parquet into `out`, and returns the rows in each by file name."""
    tables = {
        f"{split}.parquet": _convert(public, _find_split(public, split, source), split) for split in ("train", "test")
    }
    out = out.expanduser()
    try:
        out.mkdir(parents=True, exist_ok=True)
        for name, table in tables.items():
            pq.write_table(table, out / name)
    except OSError as error:
        raise DataError(f"Cannot write to {out}: {error}") from error
    return {name: table.num_rows for name, table in tables.items()}


def _find_split(public: PublicSet, split: str, source: Path | None) -> Path:
    files = " and ".join(map(public.source_file.format, ("train", "test")))
    if source is not None:
        path = source.expanduser() / public.source_file.format(split)
        if not path.is_file():
            raise DataError(f"{path} does not exist. --source is the folder with {files}.")
        return path
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(public.name, public.hub_file.format(split), repo_type="dataset"))
    except Exception as error:  # The hub client passes on the errors of whichever HTTP library it uses.
        raise DataError(
            f"Cannot download {public.name} from the Hugging Face hub: {error}\n"
            f"Fetch {files} from {public.origin}, and pass --source FOLDER."
        ) from error


def _convert(public: PublicSet, path: Path, split: str) -> pa.Table:
    rows: list[Record] = []
    for place, record in read_files([str(path)], DataConfig()):
        try:
            row = public.convert(record)
        except BadRow as error:
            raise DataError(f"{place}: {error}.") from None
        extra_info = {"split": split, "index": len(rows), **row["extra_info"]}
        rows.append({"data_source": public.name, **row, "extra_info": extra_info})
    return pa.Table.from_pylist(rows)
