"""The settings that keep libraries from contacting hosts that the user didn't name. Set them before imports."""

import sys

ENVIRONMENT = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "DISABLE_SAFETENSORS_CONVERSION": "1",
    "DO_NOT_TRACK": "1",
}
LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
