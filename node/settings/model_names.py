"""Names of the default and bundled models."""

HD_BET = "hd-bet"
DEFAULT_BRAIN_MODEL, DEFAULT_TUMOUR_MODEL = HD_BET, "hd-glio"
OFFLINE_BRAIN_MODEL, OFFLINE_TUMOUR_MODEL = "deepbet", "compact"
DEVICE_PATTERN = r"^(auto|cpu|cuda(:\d+)?)$"
