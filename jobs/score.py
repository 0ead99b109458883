"""ray job submit --working-dir . -- python jobs/score.py RUN [score's options]"""

import sys

from scanner.cli import main

if __name__ == "__main__":
    sys.exit(main(["score", *sys.argv[1:]]))
