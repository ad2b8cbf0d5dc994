"""Sets the libraries' defaults for every process of a run, before they are used."""

import os
import threading

from tqdm import tqdm

# transformers would fetch kernels from the hub and run them, and the hub's client reports on us.
os.environ.setdefault("USE_HUB_KERNELS", "NO")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
# Its own lock starts a helper process, and stays in /dev/shm when both are killed.
tqdm.set_lock(threading.RLock())
