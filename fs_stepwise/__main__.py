import sys

from fs_stepwise.cli import main

sys.exit(main())
