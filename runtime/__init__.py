import os

# transformers would fetch kernels from the hub and run them, and the hub's client reports on us.
os.environ.setdefault("USE_HUB_KERNELS", "NO")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
