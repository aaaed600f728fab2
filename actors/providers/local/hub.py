"""Gets the GGUF file for a Hugging Face repository, which takes the network only once."""

import re
import sys
from collections import defaultdict
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import HfHubHTTPError
from tqdm import tqdm

from triode.actors import system
from triode.actors.providers.local.convert import Conversion, UnsupportedModel
from triode.pipeline.errors import TriodeError

# A change to the converter's output needs a new number.
STORE_VERSION = "v1"
PREFERRED_QUANTS = ("Q4_K_M", "MXFP4", "Q4_0", "Q8_0")
CONVERTED_QUANT = "Q8_0"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
PART_AND_SUFFIX = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$")


class HubError(TriodeError):
    """Hugging Face does not answer, or does not give out the repository."""


def fetch(model: str) -> Path:
    """`model` is `OWNER/NAME` or `OWNER/NAME:QUANT`."""
    repository, _, quant = model.partition(":")
    store = huggingface_hub.cached_assets_path("triode", repository, STORE_VERSION)
    # The link is made last, so whatever it leads to is complete.
    ready = store / f"{quant.upper() or 'default'}.link"
    with open(store / "lock", "w") as lock:
        system.lock(lock, wait=True)
        if not ready.exists():
            path = _obtain(HubRepository(repository), quant.upper(), store)
            ready.unlink(missing_ok=True)
            ready.symlink_to(path.absolute())
    # Not `resolve`: llama.cpp finds the other parts of a split model by this name.
    return ready.readlink()


class HubRepository:
    """One revision, so that the files belong together."""

    def __init__(self, name: str) -> None:
        try:
            info = huggingface_hub.model_info(name, timeout=30)
        except HfHubHTTPError as error:
            raise HubError(
                f"Hugging Face answered {error.response.status_code}. Check the name; "
                "a private or gated repository needs HF_TOKEN."
            ) from error
        except Exception as error:
            # Which HTTP library raises this depends on the client's version.
            raise HubError(
                f"It is not cached, and Hugging Face is out of reach: {error}"
            ) from error
        self.name = name
        self.files = sorted(file.rfilename for file in info.siblings or ())
        self._revision = info.sha

    def download(self, file: str, bar: type[tqdm] | None = None) -> Path:  # type: ignore[type-arg]
        download = huggingface_hub.hf_hub_download
        return Path(download(self.name, file, revision=self._revision, tqdm_class=bar))

    def download_weights(self, files: list[str]) -> list[Path]:
        print(f"Downloading {self.name}", file=sys.stderr)
        return [self.download(file, tqdm) for file in files]


def _obtain(repository: HubRepository, quant: str, store: Path) -> Path:
    if builds := _gguf_builds(repository.files):
        return repository.download_weights(builds[_choose_build(list(builds), quant)])[0]
    if quant not in ("", CONVERTED_QUANT):
        raise UnsupportedModel(f"conversion gives {CONVERTED_QUANT}, not {quant}")
    target = store / f"{CONVERTED_QUANT}.gguf"
    if not target.exists():
        _convert(repository, target)
    return target


def _gguf_builds(files: list[str]) -> dict[str, list[str]]:
    """The parts of each build. An `mmproj` file is an image encoder, not a model."""
    builds = defaultdict(list)
    for file in files:
        if file.endswith(".gguf") and "mmproj" not in file:
            builds[PART_AND_SUFFIX.sub("", file)].append(file)
    return builds


def _choose_build(builds: list[str], quant: str) -> str:
    for wanted in [quant] if quant else PREFERRED_QUANTS:
        ending = re.compile(rf"(^|[-./_]){re.escape(wanted)}$", re.IGNORECASE)
        if matches := [build for build in builds if ending.search(build)]:
            return min(matches, key=len)
    if len(builds) == 1 and not quant:
        return builds[0]
    raise TriodeError(f"Choose a build with :QUANT, the end of one of these: {', '.join(builds)}.")


def _convert(repository: HubRepository, target: Path) -> None:
    shards = [file for file in repository.files if re.fullmatch(r"model[^/]*\.safetensors", file)]
    if not shards or not {"config.json", "tokenizer.json"} <= set(repository.files):
        raise UnsupportedModel("that takes model.safetensors, config.json and tokenizer.json")
    config_file = repository.download("config.json")
    for file in set(TOKENIZER_FILES) & set(repository.files):
        repository.download(file)
    conversion = Conversion(config_file.parent)
    weights = repository.download_weights(shards)
    print(f"Converting {repository.name} to GGUF", file=sys.stderr)
    conversion.write(weights, target)
