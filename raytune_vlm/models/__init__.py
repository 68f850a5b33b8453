"""Loading, adapting, running and saving transformers models."""

import logging
import os

# On a CPU with AVX-512 BF16, importing bitsandbytes, as PEFT does, fetches code from the model hub and runs it.
# Naming a local kernel that is not there stops that. The warning that follows is needless: we never use its layout.
os.environ.setdefault("LOCAL_KERNELS", f"kernels-community/quantization-bitsandbytes={os.devnull}")
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
