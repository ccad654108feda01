import sys

from executor.cli.main import main

sys.exit(main())
