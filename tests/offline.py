"""Settings that keep libraries from probing cloud metadata addresses or sending telemetry. Import this first."""

import os

SETTINGS = {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "NO_GCE_CHECK": "true",
    "FSSPEC_GCS": '{"token":"anon"}',
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    "DO_NOT_TRACK": "1",
    "GOOGLE_AUTH_TOKEN_FOR_TESTING": "fake",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_UPDATE_CHECK": "1",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
}
os.environ.update(SETTINGS)
for name in ("GOOGLE_APPLICATION_CREDENTIALS", "HF_TOKEN", "WANDB_API_KEY", "PREFECT_API_URL", "PREFECT_API_KEY"):
    os.environ.pop(name, None)
os.environ.pop("KUBERNETES_SERVICE_HOST", None)  # The cluster that the tests may be running in.
os.environ["KUBECONFIG"] = os.devnull
os.environ["CLOUDSDK_CONFIG"] = os.devnull  # Hides the developer's own default credentials.
