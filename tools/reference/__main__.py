import sys
from pathlib import Path

from cbmcore.store.output import Output
from tools.reference import pages

if __name__ == "__main__":
    for name, text in pages().items():
        Output(overwrite=True).write_file(Path(*sys.argv[1:2] or ["docs"], name), text.encode())
