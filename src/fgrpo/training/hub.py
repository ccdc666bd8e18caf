"""Upload a run's model to the Hugging Face Hub."""

import logging

from huggingface_hub import HfApi

from fgrpo.errors import FgrpoError, InputError, describe_error
from fgrpo.model.source import STEP_MARK
from fgrpo.training.folder import RunFolder
from fgrpo.training.settings import HubSettings

log = logging.getLogger(__name__)


def open_repository(settings: HubSettings, folder: RunFolder) -> str:
    """Create the repository before the training, so that a missing token costs nothing. Return its id."""
    api, name = HfApi(), settings.hub_model_id or folder.path.resolve().name
    try:
        name = api.create_repo(name, private=settings.hub_private_repo, exist_ok=True).repo_id
        api.auth_check(name, write=True)
        private = api.model_info(name).private
    except Exception as error:  # its HTTP library differs between versions
        raise InputError(
            f"push_to_hub cannot write to {name}. Check hub_model_id, and run `hf auth login` with a token "
            f"that may write. {describe_error(error)}"
        ) from None
    if settings.hub_private_repo and not private:
        raise InputError(f"{name} is public. Choose another hub_model_id, or pass --no-hub-private-repo.")
    return name


def push(folder: RunFolder, repository: str) -> None:
    try:
        HfApi().upload_folder(
            repo_id=repository,
            folder_path=folder.model,
            ignore_patterns=[STEP_MARK],
            delete_patterns=["model*.safetensors*"],  # an earlier upload may have had other shards
            commit_message="Upload a model trained with fgrpo",
        )
    except Exception as error:
        raise FgrpoError(
            f"The model is saved in {folder.model}, but its upload failed. The same command with --resume "
            f"tries again. {describe_error(error)}"
        ) from None
    log.info("Uploaded the model to %s.", repository)
