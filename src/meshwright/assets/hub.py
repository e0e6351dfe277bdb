"""Asking the Hugging Face Hub for a model's commit, and downloading its files."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path

from meshwright.assets.folders import remove_tree
from meshwright.assets.staged import SourceUnreachable
from meshwright.base.errors import MeshwrightError

LOOKUP_TIMEOUT_S = 30


@contextmanager
def _hub_errors() -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        message = "it is gated: accept its terms on the Hub, and set HF_TOKEN"
        raise MeshwrightError(message) from None
    except errors.RevisionNotFoundError:
        raise MeshwrightError("it has no such revision") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise MeshwrightError("the Hub has no such model, or it needs HF_TOKEN") from None
    except Exception as error:  # The client raises its own errors and those of its HTTP library.
        status = getattr(getattr(error, "response", None), "status_code", None)
        kind = MeshwrightError if status == HTTPStatus.NOT_FOUND else SourceUnreachable
        raise kind(str(error).strip().partition("\n")[0] or type(error).__name__) from None


def look_up(model: str, revision: str, token: str | None) -> str:
    from huggingface_hub import model_info

    with _hub_errors():
        info = model_info(model, revision=revision or None, token=token, timeout=LOOKUP_TIMEOUT_S)
    return str(info.sha)


def download(
    model: str, commit: str, patterns: Sequence[str], into: Path, token: str | None
) -> None:
    """Download a commit's files into a folder, resuming an interrupted download there."""
    from huggingface_hub import HfApi, snapshot_download
    from huggingface_hub.utils import filter_repo_objects  # type: ignore[attr-defined]

    allowed = [form for p in patterns for form in (p, f"{p.rstrip('/')}/*")] or None
    with _hub_errors():
        info = HfApi(token=token).model_info(model, revision=commit, timeout=LOOKUP_TIMEOUT_S)
        names = [file.rfilename for file in info.siblings or ()]
        snapshot_download(
            model, revision=commit, allow_patterns=allowed, local_dir=into, token=token
        )
    # When the Hub cannot be reached, the client returns a half-filled folder as if it were whole.
    for name in filter_repo_objects(names, allow_patterns=allowed):
        if not (into / name).is_file():
            raise SourceUnreachable(f"the download stopped before {name}")
    remove_tree(into / ".cache" / "huggingface")
    if (into / ".cache").is_dir() and not any((into / ".cache").iterdir()):
        (into / ".cache").rmdir()
