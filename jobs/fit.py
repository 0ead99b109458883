"""ray job submit --working-dir . -- python jobs/fit.py DATA... --out REF [fit's options]"""

import sys

from scanner.cli import main

if __name__ == "__main__":
    sys.exit(main(["fit", *sys.argv[1:]]))
