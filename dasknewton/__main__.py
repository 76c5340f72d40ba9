import sys

from dasknewton.cli import main

if __name__ == "__main__":
    sys.exit(main())
