import sys

from tp_triton.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
