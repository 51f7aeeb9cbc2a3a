import sys
from pathlib import Path

from sweeps.engine.reference import pages

if __name__ == "__main__":
    for name, text in pages().items():
        Path(*sys.argv[1:2] or ["docs"], name).write_text(text, "utf-8")
