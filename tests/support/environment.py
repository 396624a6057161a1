"""An environment in which nothing reaches the user's credentials, caches, proxies or the internet."""

import os
from pathlib import Path

from tests.support import s3

REPOSITORY = Path(__file__).resolve().parents[2]

_CLEARED = ("RANGEFETCH_", "AWS_", "HF_", "HUGGING_FACE_", "HUGGINGFACE_", "FSSPEC_", "S3_", "PROMETHEUS_")
_CLEARED += ("AZURE_", "GOOGLE_", "GCE_", "CLOUDSDK_", "STORAGE_EMULATOR_", "IDENTITY_", "MSI_", "R2_", "WEKA_")
_CLEARED += ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "RANK", "WORLD_SIZE", "SLURM_", "PMI_", "OMPI_COMM_")
_NOWHERE = "http://127.0.0.1:1"


def is_inherited_setting(name):
    if name.startswith("RANGEFETCH_TEST_"):
        return False
    return name.startswith(_CLEARED) or name.lower().endswith("_proxy") or name == "NOTIFY_SOCKET"


def safe_settings(folder):
    """Every default place is under `folder`, and every default endpoint is a closed loopback port."""
    folder = Path(folder)
    workers = {"RANGEFETCH_WORKERS": count} if (count := os.environ.get("RANGEFETCH_TEST_WORKERS")) else {}
    return (
        s3.environment(_NOWHERE)
        | workers
        | {
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_GCE_CHECK": "true",
            "STORAGE_EMULATOR_HOST": _NOWHERE,
            "CLOUDSDK_CONFIG": str(folder / "gcloud"),
            "AZURE_TOKEN_CREDENTIALS": "EnvironmentCredential",  # The others ask a metadata address, or run programs.
            "NETRC": os.devnull,
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "RANGEFETCH_SOCKET": str(folder / "default.sock"),
            "RANGEFETCH_CACHE_DIR": str(folder / "default-cache"),
            "XDG_CACHE_HOME": str(folder / "xdg-cache"),
            "XDG_CONFIG_HOME": str(folder / "xdg-config"),
            "XDG_DATA_HOME": str(folder / "xdg-data"),
            "XDG_STATE_HOME": str(folder / "xdg-state"),
            "XDG_RUNTIME_DIR": str(folder),
            "HF_HOME": str(folder / "hf"),
            "HF_ENDPOINT": _NOWHERE,
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "DO_NOT_TRACK": "1",
            "NO_ALBUMENTATIONS_UPDATE": "1",
            "RAY_USAGE_STATS_ENABLED": "0",
            "WANDB_MODE": "disabled",
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
        }
    )


def clean_environment(folder, changes=None):
    """For a child process. A change to None removes the variable."""
    inherited = {name: value for name, value in os.environ.items() if not is_inherited_setting(name)}
    merged = inherited | safe_settings(folder) | (changes or {})
    return {name: str(value) for name, value in merged.items() if value is not None}


def program_of(checkout):
    """Options for a `Daemon` that runs another checkout's code, in that checkout's `.venv`. None is this checkout."""
    if checkout is None:
        return {}
    return {"python": checkout / ".venv/bin/python", "env": {"PYTHONSAFEPATH": "1", "PYTHONPATH": checkout}}
