"""`verl-lite export`: checks a checkpoint and the target folder, and then exports in this process."""

from pathlib import Path

from verl_lite.config.roles import PretrainedConfig
from verl_lite.errors import CheckpointError
from verl_lite.models.export import ADAPTER_CONFIG, DESCRIPTION, WHOLE_MODEL, export_model
from verl_lite.models.loading import DTYPES, silence_transformers
from verl_lite.run.files import checkpoints_in
from verl_lite.run.manifest import MANIFEST, Manifest, newest_whole


def model_in(path: str, key: str) -> str:
    """For a run folder or a checkpoint, the whole model that it holds. Any other path stays as it is."""
    folder = Path(path)
    is_a_checkpoint = (folder / MANIFEST).is_file() and (folder / "actor").is_dir()
    if (folder / "config.json").exists() or not (is_a_checkpoint or checkpoints_in(folder)):
        return path
    checkpoint = folder if is_a_checkpoint else next(iter(checkpoints_in(folder).values()))
    for name in (WHOLE_MODEL, DESCRIPTION):
        if any((checkpoint / "actor" / name).glob("model*.safetensors")):
            return str(checkpoint / "actor" / name)
    raise CheckpointError(
        f"{key}={path} holds a checkpoint, but no model that transformers loads. "
        f"Run `verl-lite export {checkpoint} --out FOLDER`, and give that folder."
    )


def export_checkpoint(
    path: Path,
    out: Path,
    adapter_only: bool = False,
    base_model: str | None = None,
    trust_remote_code: bool = False,
    precision: str = "fp32",
) -> Path:
    """`path` is a checkpoint, its actor folder, or a run folder. Returns the checkpoint that was used."""
    if path.name == "actor":
        path = path.parent
    found = (path, Manifest.read(path)) if (path / "actor").is_dir() else newest_whole(path)
    if found is None:
        raise CheckpointError(f"There is no checkpoint at {path}. A run saves one at its last step.")
    checkpoint, manifest = found
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise CheckpointError(f"{out} is not an empty folder. Choose another --out, so that nothing is overwritten.")
    if adapter_only and not (checkpoint / "actor" / DESCRIPTION / ADAPTER_CONFIG).exists():
        raise CheckpointError(f"{checkpoint} was not trained with LoRA, so it has no adapter.")
    silence_transformers()
    base = PretrainedConfig(path=base_model or manifest.base_model, trust_remote_code=trust_remote_code)
    try:
        export_model(checkpoint / "actor", out, base, merge_adapter=not adapter_only, dtype=DTYPES[precision])
    except (OSError, ValueError, ImportError) as error:
        raise CheckpointError(f"{checkpoint} cannot be exported: {error}") from error
    return checkpoint
