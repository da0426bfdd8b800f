"""One config file from the Hugging Face Hub or its cache. No weights and no code."""

from pathlib import Path

from moepad.preflight.text import plain
from moepad.shared.errors import BadInputError, UndeterminedError


def fetch(repo: str, filename: str, revision: str | None, optional: bool = False) -> Path | None:
    """The cached file, or None if the repository has none of that name."""
    name = plain(repo, 200)
    try:
        from huggingface_hub import constants, errors, hf_hub_download
    except ImportError:
        raise UndeterminedError(
            f"{name} is no local path, and reading a Hub id needs huggingface_hub: "
            "pip install huggingface_hub, or give the model's folder"
        ) from None
    try:
        return Path(hf_hub_download(repo, filename, revision=revision))
    except errors.LocalEntryNotFoundError:
        if optional and constants.HF_HUB_OFFLINE:
            return None  # As for an offline vLLM, what is not in the cache does not exist.
        why = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else "the Hub cannot be reached"
        raise UndeterminedError(
            f"{name} is no local path, its {filename} is not in the Hub cache, and {why}"
        ) from None
    except errors.EntryNotFoundError:
        return None
    except errors.GatedRepoError:
        raise BadInputError(f"{name} is gated: accept its terms and set HF_TOKEN") from None
    except errors.RevisionNotFoundError:
        raise BadInputError(f"{name} has no revision {plain(revision)}") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise BadInputError(
            f"{name} is neither a local path nor a Hub repository (a private one needs HF_TOKEN)"
        ) from None
    except Exception as error:  # The HTTP library, and so its errors, differ between releases.
        raise UndeterminedError(f"cannot fetch {filename} of {name}: {plain(error, 200)}") from None
