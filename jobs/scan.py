"""ray job submit --working-dir . -- python jobs/scan.py DATA... --out RUN [scan's options]"""

import sys

from scanner.cli import main

if __name__ == "__main__":
    sys.exit(main(["scan", *sys.argv[1:]]))
