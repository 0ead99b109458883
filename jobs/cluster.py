"""ray job submit --working-dir . -- python jobs/cluster.py RUN [cluster's options]"""

import sys

from scanner.cli import main

if __name__ == "__main__":
    sys.exit(main(["cluster", *sys.argv[1:]]))
