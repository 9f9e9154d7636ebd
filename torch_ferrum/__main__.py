import sys

from torch_ferrum.cli import main

sys.exit(main())
