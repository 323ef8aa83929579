"""Writes down how it was started."""

import json
import os
import sys
from pathlib import Path

seen = {
    "variables": dict(os.environ),
    "arguments": sys.orig_argv[1:],
    "python": sys.prefix,
    "folder": os.getcwd(),
    "leads_a_session": os.getsid(0) == os.getpid(),
    "can_record": os.access(Path(os.environ["TORCHELASTIC_ERROR_FILE"]).parent, os.W_OK),
}
Path(f"{os.environ['RANK']}.json").write_text(json.dumps(seen))
