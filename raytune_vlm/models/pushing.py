"""Uploads an export to the model hub."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub import HfApi
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalTokenNotFoundError
from huggingface_hub.utils import validate_repo_id

from raytune_vlm import storage
from raytune_vlm.errors import RunError, UserError
from raytune_vlm.settings import flatten

_WEIGHTS = (".safetensors", ".bin", ".index.json", "adapter_config.json")


def check_name(repository: str) -> None:
    try:
        validate_repo_id(repository)
    except HFValidationError as error:
        raise UserError(f"--push: {error}") from None


def require_portable(folder: str) -> None:
    """A base that is named by its folder is of no use elsewhere, and its path is nobody else's business."""
    for file in (file for file in storage.listing(folder, recursive=True) if file.endswith("config.json")):
        for key, value in flatten(storage.read_json(os.path.join(folder, file))):
            if isinstance(value, str) and _is_place(value):
                raise UserError(
                    f"--push: {file} names {value} as its {key}, which others cannot open; "
                    "export with --merge, or train from a model on the hub"
                )


def _is_place(text: str) -> bool:
    return (text.startswith("/") and os.path.isdir(text)) or ("://" in text[:12] and not text.startswith("http"))


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client's own, its HTTP library's and those of its Rust uploader
        status = error.response.status_code if isinstance(error, HfHubHTTPError) else None
        if isinstance(error, UserError):
            raise
        if status in (401, 403) or isinstance(error, LocalTokenNotFoundError):
            raise UserError(
                "--push: the export is written, but the hub wants an HF_TOKEN that may write there"
            ) from None
        cause = f"status {status}" if status else type(error).__name__  # its text may hold a signed address
        raise RunError(
            f"the export is written, but the hub did not take it ({cause}); `hf upload` tries again"
        ) from None


def push(folder: str, repository: str, public: bool) -> str:
    """Returns the repository's address. It never changes who may see one that exists, and deletes nothing."""
    api = HfApi()
    with _explained():
        address = api.create_repo(repository, private=not public, exist_ok=True)
        found = api.model_info(address.repo_id)
        if not (found.private or public):
            raise UserError(f"--push: the export is written, but {address.repo_id} is public; --public allows that")
        others = {one.rfilename for one in found.siblings or ()} - set(storage.listing(folder, recursive=True))
        if stale := sorted(name for name in others if name.endswith(_WEIGHTS)):
            raise UserError(
                f"--push: the export is written, but {address.repo_id} holds {stale[0]}, "
                "which could be loaded in its place; choose another repository"
            )
        api.upload_folder(repo_id=address.repo_id, folder_path=folder, commit_message="Upload an export")
    return str(address)
